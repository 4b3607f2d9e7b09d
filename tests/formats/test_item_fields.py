"""A batch whose items lack what its steps read is refused before any call."""

import json
from pathlib import Path

import pytest
from openpyxl import Workbook

from rondel import InputError
from support import flow

ROWS = [{"id": "1", "text": "Loose lid"}, {"id": "2", "text": "Too loud"}]
ASK = {"prompt": "{{ item.id }}|{{ item.customer }}|{{ item.text }}"}


def batch(*steps, **keys):
    return flow({"id": "rows", "for_each": {"steps": list(steps), **keys}})


def table(*steps, text="id,text\n1,Loose lid\n2,Too loud\n", **keys):
    Path("rows.csv").write_text(text)
    return batch(*steps, file="rows.csv", **keys)


def test_a_missing_column_is_refused_before_any_call(cli, model):
    done = cli("run", cli.file(table(ASK)), status=2)
    assert "`item.customer`, but" in done.stderr
    assert "rows.csv has no such column. Its columns are: id, text." in done.stderr
    assert model.requests == []


@pytest.mark.parametrize(
    "source",
    [
        *({"file": f"rows.{ending}"} for ending in ("xlsx", "json", "jsonl")),
        {"files": "*.json"},
        {"over": "input"},
        {"over": json.dumps(ROWS)},
        {"over": "['a', 'b']"},
    ],
    ids=str,
)
def test_every_source_that_is_known_at_submission_is_checked(client, source):
    book = Workbook()
    for row in (ROWS[0], *(each.values() for each in ROWS)):
        book.active.append(list(row))
    book.save("rows.xlsx")
    Path("rows.json").write_text(json.dumps(ROWS))
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    with pytest.raises(InputError, match=r"reads `item\.customer`, but .* has no such"):
        client.dry_run(batch(ASK, **source), ROWS)


INNER = {"inputs": ["row"], "steps": [{"prompt": "{{ row.customer }}"}]}


@pytest.mark.parametrize(
    ("step", "keys"),
    [
        ({"prompt": '{{ item["customer name"] }}'}, {}),
        ({"prompt": "{{ row.customer }}"}, {"item_as": "row"}),
        ({"prompt": "{{ item.customer.upper() ~ '!' }}"}, {}),
        ({"prompt": "{% if item.text %}{{ item.customer | trim }}{% endif %}"}, {}),
        ({"prompt": "{% if item.customer %}a{% endif %} {{ item.customer }}"}, {}),
        ({"prompt": "{% if item.customer == 'Ada' %}a{% endif %}b"}, {}),
        ({"prompt": "{% set row = item %}{{ row.customer }}"}, {}),
        ({"prompt": "{{ item.client or item.customer }}"}, {}),
        ({"prompt": "Hello", "system": "{{ item.customer }}"}, {}),
        ({"prompt": "{{ item.customer }}", "when": "item.text"}, {}),
        ({"prompt": "Hello", "when": "item.customer == 'Ada'"}, {}),
        ({"prompt": "Hello", "id": "reply"}, {"score": "reply == item.customer ? 1 : 0"}),
        ({"shell": "true", "env": {"WHO": "{{ item.customer }}"}}, {}),
        (
            {
                "repeat": {
                    "steps": [{"prompt": "Hello"}],
                    "until": {"judge": {"criteria": "{{ item.customer }}"}},
                }
            },
            {},
        ),
        ({"for_each": {"over": "[1]", "steps": [{"prompt": "{{ row.customer }}"}]}}, {"item_as": "row"}),
        ({"flow": INNER, "with": {"row": "{{ item }}"}}, {}),
    ],
)
def test_a_read_is_found_however_it_is_written(client, step, keys):
    with pytest.raises(InputError, match=r"customer.*has no such column"):
        client.dry_run(table({"set": "item.id"}, step, **keys))


@pytest.mark.parametrize(
    "step",
    [
        {"prompt": "{% if item.customer %}For {{ item.customer }} of {{ item.town }}{% endif %}."},
        {"prompt": "{% if not item.customer %}-{% else %}{{ item.customer }}{% endif %}"},
        {"prompt": "{% if item.id %}-{% elif item.text %}{{ item.customer }}{% endif %}"},
        {
            "prompt": "{%- if item.customer is defined and item.customer != '' -%}{{ item.customer }}{% endif %}."
        },
        {"prompt": "{% if 'customer' in item %}{{ item['customer'] }}{% endif %}."},
        {"prompt": "{{ item.customer | default('you') }} {{ item.customer | trim | default('you', true) }}"},
        {"prompt": "{{ item.customer or 'you' }} {{ item.text or item.customer }}"},
        {"prompt": "{{ item.customer if item.customer else 'you' }} {{ item.get('customer', 'you') }}"},
        {"prompt": "{% set who = item.customer %}{% if who %}{{ who }}{% endif %}."},
        {"prompt": "{% for item in [{'customer': 1}] %}{{ item.customer }}{% endfor %}"},
        {"prompt": "{% raw %}{{ item.customer }}{% endraw %}{# {{ item.customer }} #} {{ 'item.customer' }}"},
        {"prompt": "{% for name, cell in item.items() %}{{ name }}{% endfor %}{{ item.text.strip()[:9] }}"},
        {"prompt": "{{ item.customer }}", "when": "item.customer"},
        {"prompt": "{{ item.customer }}", "when": "item.customer != null && item.id"},
        {"prompt": "{{ item.customer }}", "when": "item.id == 3"},
        {"if": "typeof item.customer === 'undefined'", "else": [ASK]},
        {"set": "[item?.customer, item.customer?.trim(), item.customer ?? '', item.customer || '']"},
        {"set": "[item.text.length, [{customer: 1}].map(item => item.customer)]"},
        {"for_each": {"over": "[{customer: 1}]", "steps": [{"prompt": "{{ item.customer }}"}]}},
    ],
)
def test_a_flow_that_handles_the_absence_is_accepted(client, step):
    preview = client.dry_run(table({"set": "item.id"}, step))
    assert (preview.batches[0].items, preview.warnings) == (2, [])


def test_an_optional_column_that_looks_misspelt_is_refused(client):
    with pytest.raises(InputError, match="Did you mean `text`"):
        client.dry_run(table({"prompt": "{{ item.id }} {{ item.texts or '' }}"}))


def test_records_that_differ_need_a_field_only_where_they_reach_its_read(client):
    records = [{"kind": "bug", "at": {"line": 3}}, {"kind": "idea"}, {"kind": "bug", "at": None}]
    ask = {"prompt": "{{ item.at.line }}"}
    for_bugs = batch(ask | {"when": "item.kind == 'bug'"}, over="input")
    assert client.dry_run(for_bugs, records).batches[0].items == 3
    with pytest.raises(InputError, match=r"`item\.at\.line`.* missing from 1 item, from item 2"):
        client.dry_run(batch(ask, over="input"), records)
    with pytest.raises(InputError, match="missing from 1 item, from item 4"):
        client.dry_run(for_bugs, [*records, {"kind": "bug", "at": {}}])


def test_a_false_flag_excuses_the_field_behind_it(client):
    ask = {"prompt": "Hello{% if item.vip %} {{ item.title }}{% endif %}"}
    records = [{"vip": True, "title": "Dr"}, {"vip": False}]
    assert client.dry_run(batch(ask, over="input"), records).batches[0].items == 2


def test_a_loop_that_the_inputs_rule_out_is_not_checked(client):
    source = flow({"when": "input[0].customer", "for_each": {"over": "input", "steps": [ASK]}})
    assert client.dry_run(source, ROWS).warnings == []


def test_a_column_answers_to_a_name_in_brackets_or_behind_an_alias_in_any_case(client):
    ask = {"prompt": '{{ item["full name"] }} {{ row.town }}'}
    preview = client.dry_run(table(ask, text="Full Name,TOWN\nAda,Oslo\n", item_as="row"))
    assert preview.batches[0].first == {"full name": "Ada", "town": "Oslo"}


@pytest.mark.parametrize("amount", ["$12.50", "1,234.5", "12,5", "12 kg"])
def test_an_amount_that_an_expression_would_not_read_as_a_number_is_refused(client, amount):
    text = f"id;amount\n1;7\n2;{amount}\n"
    with pytest.raises(InputError, match=r"computes with `item\.amount`, but item 2 of"):
        client.dry_run(table({"prompt": "Hello", "when": "item.amount > 10"}, text=text))
    assert (
        client.dry_run(table({"prompt": "{{ item.amount }}"}, text=text)).batches[0].last["amount"] == amount
    )


def test_an_empty_batch_gets_a_warning(client):
    Path("none.json").write_text("[]")
    for source in (
        table(ASK, text="id,customer,text\n"),
        batch(ASK, file="none.json"),
        batch(ASK, over="input"),
    ):
        (warning,) = client.dry_run(source, []).warnings
        assert "There are no items in" in warning
