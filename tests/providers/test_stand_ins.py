"""The stand-ins speak what the makers' own SDKs understand, and they do refuse."""

import anthropic
import openai
import pytest
from providers.stand_in import StandIn

from rondel.testing import Reply

SCHEMA = {"type": "object", "properties": {"page": {"type": "integer"}}}
ASKED = [{"role": "user", "content": "Read page 1."}]


@pytest.fixture
def provider():
    with StandIn() as provider:
        first = Reply(
            "Let me look.", tool_calls=[("read", {"page": 1})], delta={"reasoning_content": "Hm, hm."}
        )
        provider.script(first, "It is blank.")
        yield provider


def test_openais_sdk_has_a_tool_round_on_chat(provider):
    asking = {
        "model": "deepseek-chat",
        "tools": [{"type": "function", "function": {"name": "read", "parameters": SCHEMA}}],
    }
    with openai.OpenAI(base_url=provider.url, api_key="none") as sdk:
        with sdk.chat.completions.stream(**asking, messages=ASKED) as stream:
            said = stream.get_final_completion().choices[0].message
        (call,) = said.tool_calls
        assert (said.content, call.function.arguments) == ("Let me look.", '{"page": 1}')
        function = {"name": "read", "arguments": call.function.arguments}
        back = {
            "role": "assistant",
            "tool_calls": [{"id": call.id, "type": "function", "function": function}],
        }
        result = {"role": "tool", "tool_call_id": call.id, "content": "nothing"}
        with pytest.raises(openai.BadRequestError, match="must be passed back"):
            sdk.chat.completions.create(**asking, messages=[*ASKED, back, result])
        back["reasoning_content"] = said.reasoning_content
        answer = sdk.chat.completions.create(**asking, messages=[*ASKED, back, result])
    assert (answer.choices[0].message.content, answer.usage.completion_tokens) == ("It is blank.", 3)


def test_openais_sdk_has_a_tool_round_on_responses(provider):
    tool = {"type": "function", "name": "read", "parameters": SCHEMA, "strict": False}
    asking = {"model": "gpt-6-luna", "tools": [tool], "store": False}
    with openai.OpenAI(base_url=provider.url, api_key="none", _strict_response_validation=True) as sdk:
        events = list(sdk.responses.create(**asking, input=ASKED, stream=True))
        assert "".join(each.delta for each in events if each.type.endswith("text.delta")) == "Let me look."
        thought, said, call = (item.to_dict() for item in events[-1].response.output)
        result = {"type": "function_call_output", "call_id": call["call_id"], "output": "nothing"}
        with pytest.raises(openai.BadRequestError, match="required 'reasoning' item"):
            sdk.responses.create(**asking, input=[*ASKED, said, call, result])
        with sdk.responses.stream(**asking, input=[*ASKED, thought, said, call, result]) as stream:
            answer = stream.get_final_response()
    assert (answer.output_text, answer.usage.output_tokens) == ("It is blank.", 3)


def test_anthropics_sdk_has_a_tool_round_on_messages(provider):
    asking = {
        "model": "claude-sonnet-5-5",
        "max_tokens": 99,
        "tools": [{"name": "read", "input_schema": SCHEMA}],
    }
    url = provider.url.removesuffix("/v1")
    with anthropic.Anthropic(base_url=url, api_key="none", _strict_response_validation=True) as sdk:
        with sdk.messages.stream(**asking, messages=ASKED) as stream:
            said = stream.get_final_message()
        assert [block.type for block in said.content] == ["thinking", "text", "tool_use"]
        assert (said.stop_reason, said.content[2].input) == ("tool_use", {"page": 1})
        result = {"type": "tool_result", "tool_use_id": said.content[2].id, "content": "nothing"}
        messages = [
            *ASKED,
            {"role": "assistant", "content": said.content},
            {"role": "user", "content": [result]},
        ]
        with pytest.raises(anthropic.BadRequestError, match="different conversation"):
            sdk.messages.create(**asking, system="Changed.", messages=messages)
        with pytest.raises(anthropic.BadRequestError, match=r"body\.seed"):
            sdk.messages.create(**asking, messages=messages, extra_body={"seed": 1})
        answer = sdk.messages.create(**asking, messages=messages)
    assert (answer.content[0].text, answer.usage.output_tokens) == ("It is blank.", 3)
