"""Rondel runs loops of LLM turns that must not be lost.

A recorded call is never sent again, and every request that is sent is on the bill, whatever crashes.

    from rondel import Client

    with Client() as client:
        run = client.run("tagline.yaml", variables={"product": "a kettle"}, id="kettle-1")
        print(run.output, run.stop_reason, run.cost.usd)

Kill that program and start it again, and it goes on from the turn that was in flight.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rondel._client import AsyncClient, AsyncRun
    from rondel._flow_builder import FlowBuilder
    from rondel._python.adapters import FunctionCall, function, idempotency_key, tool, workspace
    from rondel._python.agents import Agent, LoopAgent
    from rondel._python.aliases import Pipeline as Pipeline
    from rondel._python.aliases import StepInput as StepInput
    from rondel._python.aliases import StepOutput as StepOutput
    from rondel._python.aliases import Workflow as Workflow
    from rondel._python.aliases import if_ as if_
    from rondel._python.chat_client import ChatClient
    from rondel._python.context_providers import (
        AgentModeProvider,
        TodoProvider,
        get_agent_mode,
        set_agent_mode,
    )
    from rondel._python.durable import durable, endpoint
    from rondel._python.flow_result import FlowResult
    from rondel._python.flows import AgentFlow
    from rondel._python.harness import (
        background_tasks_running,
        background_tasks_running_message,
        create_harness_agent,
        todos_remaining,
        todos_remaining_message,
    )
    from rondel._python.loops import (
        AgentLoopMiddleware,
        AIJudgeLoopEvaluator,
        CompletionMarkerLoopEvaluator,
        DelegateLoopEvaluator,
        LoopContext,
    )
    from rondel._python.loops import JudgeVerdict as JudgeVerdict
    from rondel._python.mcp import MCP
    from rondel._python.patterns import (
        Discussion,
        StepResult,
        Task,
        WorkflowContext,
        WorkflowHooksConfig,
        loop,
        optimize,
        parallel,
        repeat,
        route,
        when,
    )
    from rondel._python.patterns import If as If
    from rondel._python.patterns import Loop as Loop
    from rondel._python.patterns import Parallel as Parallel
    from rondel._python.patterns import Repeat as Repeat
    from rondel._python.patterns import Route as Route
    from rondel._python.patterns import TaskExecutionConfig as TaskExecutionConfig
    from rondel._python.patterns import TaskOutputConfig as TaskOutputConfig
    from rondel._python.responses import (
        AgentResponse,
        AgentResponseUpdate,
        ApprovalRequest,
        Message,
        RunFailedError,
    )
    from rondel._python.sessions import AgentSession
    from rondel._python.waiting import approval, approval_async, sleep, sleep_async
    from rondel._sync_client import Client, Run
    from rondel_client.models import Cost, Event, RunStatus, RunSummary, Turn
    from rondel_client.submit.validation import Validation
    from rondel_core.errors import (
        InputError,
        InvalidFlowError,
        RondelError,
        RunNotFoundError,
        UnavailableError,
    )

__all__ = [
    "MCP",
    "AIJudgeLoopEvaluator",
    "Agent",
    "AgentFlow",
    "AgentLoopMiddleware",
    "AgentModeProvider",
    "AgentResponse",
    "AgentResponseUpdate",
    "AgentSession",
    "ApprovalRequest",
    "AsyncClient",
    "AsyncRun",
    "ChatClient",
    "Client",
    "CompletionMarkerLoopEvaluator",
    "Cost",
    "DelegateLoopEvaluator",
    "Discussion",
    "Event",
    "FlowBuilder",
    "FlowResult",
    "FunctionCall",
    "InputError",
    "InvalidFlowError",
    "LoopAgent",
    "LoopContext",
    "Message",
    "RondelError",
    "Run",
    "RunFailedError",
    "RunNotFoundError",
    "RunStatus",
    "RunSummary",
    "StepResult",
    "Task",
    "TodoProvider",
    "Turn",
    "UnavailableError",
    "Validation",
    "WorkflowContext",
    "WorkflowHooksConfig",
    "approval",
    "approval_async",
    "background_tasks_running",
    "background_tasks_running_message",
    "create_harness_agent",
    "durable",
    "endpoint",
    "function",
    "get_agent_mode",
    "idempotency_key",
    "loop",
    "optimize",
    "parallel",
    "repeat",
    "route",
    "set_agent_mode",
    "sleep",
    "sleep_async",
    "todos_remaining",
    "todos_remaining_message",
    "tool",
    "when",
    "workspace",
]

# Names load on first use, so that `rondel status` does not wait for what only `rondel run` needs.
_HOMES = {
    "rondel._client": "AsyncClient AsyncRun",
    "rondel._flow_builder": "FlowBuilder",
    "rondel_client.submit.validation": "Validation",
    "rondel._python.adapters": "FunctionCall function idempotency_key tool workspace",
    "rondel._python.agents": "Agent LoopAgent",
    "rondel._python.chat_client": "ChatClient",
    "rondel._python.mcp": "MCP",
    "rondel._python.aliases": "Pipeline StepInput StepOutput Workflow if_",
    "rondel._python.context_providers": "AgentModeProvider TodoProvider get_agent_mode set_agent_mode",
    "rondel._python.durable": "durable endpoint",
    "rondel._python.flow_result": "FlowResult",
    "rondel._python.flows": "AgentFlow",
    "rondel._python.harness": (
        "background_tasks_running background_tasks_running_message "
        "create_harness_agent todos_remaining todos_remaining_message"
    ),
    "rondel._python.loops": (
        "AgentLoopMiddleware AIJudgeLoopEvaluator CompletionMarkerLoopEvaluator "
        "DelegateLoopEvaluator JudgeVerdict LoopContext"
    ),
    "rondel._python.patterns": (
        "Discussion StepResult Task WorkflowContext WorkflowHooksConfig loop optimize parallel repeat route when "
        "If Loop Parallel Repeat Route TaskExecutionConfig TaskOutputConfig"
    ),
    "rondel._python.responses": "AgentResponse AgentResponseUpdate ApprovalRequest Message RunFailedError",
    "rondel._python.sessions": "AgentSession",
    "rondel._python.waiting": "approval approval_async sleep sleep_async",
    "rondel._sync_client": "Client Run",
    "rondel_client.models": "Cost Event RunStatus RunSummary Turn",
    "rondel_core.errors": "InputError InvalidFlowError RondelError RunNotFoundError UnavailableError",
}

# Names from PraisonAI and Agent Framework that Rondel lacks, with the advice that importing each one gives.
_LACKING = {
    "AgentTeam Agents PraisonAIAgents WorkflowManager": "Put the agents or tasks in an AgentFlow.",
    "Include include": "Use the other AgentFlow as a step.",
    "WorkflowStepError": "A failed run is returned. Read its `status` and `error`.",
    "YAMLWorkflowParser": "Write the steps in an AgentFlow, or in a Rondel flow file.",
    "TaskContextConfig": "To pass on an earlier output, write {{name_output}} in the task's `action`.",
    "TaskRoutingConfig": "To branch, use route() or when().",
    "WorkflowPlanningConfig": "Write the plan as steps, or have a first step make it.",
    "WorkflowMemoryConfig": "Keep what later steps need in `variables`.",
    "WorkflowOutputConfig OutputConfig": "To hide a flow's progress, pass verbose=False.",
    "MAX_NESTING_DEPTH": "Leave it out. A flow that is nested too deeply is refused before it starts.",
    "OpenAIChatClient OpenAIChatCompletionClient FoundryChatClient": "Use ChatClient(model).",
    "BaseChatClient ChatResponse ChatResponseUpdate": "Use ChatClient(model). In tests, use rondel.testing.ScriptedModel.",
    "ChatOptions": "Pass `options` as a dict.",
    "Content": "Give a Message text, or the Path of a file.",
    "AgentMiddleware AgentContext MiddlewareTermination": (
        "To end a loop, return False from its `should_continue`. Put other code around `agent.run`."
    ),
    "BackgroundAgentsProvider BackgroundTaskInfo BackgroundTaskStatus": "Use create_harness_agent(background_agents=...).",
    "TodoItem": "Read `session.todos`. The model changes the list with its tools.",
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names.split():
            return getattr(import_module(module), name)
    for names, advice in _LACKING.items():
        if name in names.split():
            raise ImportError(f"Rondel has no `{name}`. {advice}")
    raise AttributeError(f"module 'rondel' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
