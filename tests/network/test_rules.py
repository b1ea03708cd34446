import pytest
from hypothesis import given
from hypothesis import strategies as st

from aenv_cli.errors import InvalidInput, LimitExceeded
from aenv_cli.runtime.network import EgressRules
from aenv_cli.runtime.network.policy import Policy
from aenv_cli.runtime.network.rules import MAX_RULES, AllowedNames
from aenv_cli.runtime.network.rulesets import slot_sets
from tests.network.harness import ALL, SUBNET, only


def test_entries_keep_their_spelling_and_order():
    rules = EgressRules.parse(
        [" Example.COM.\r\n", "203.0.113.9/24", "203.0.113.9/24"], ["::/0"], internet=False
    )
    assert rules == EgressRules(allow=("Example.COM.", "203.0.113.9/24"), deny=("::/0", ALL))
    assert [str(item) for item in rules.allowed_ranges] == ["203.0.113.0/24"]


@pytest.mark.parametrize(
    ("allow", "deny", "complaint"),
    [
        ([], ["example.com"], "cannot deny"),
        ([], ["203.0.113.0/33"], "cannot deny"),
        ([], [""], "cannot deny"),
        (["example.com"], [], "all other traffic"),
        (["example.com"], ["0.0.0.0/1"], "all other traffic"),
        *(
            ([entry], [ALL], "cannot allow")
            for entry in (
                "",
                "*",
                "*.",
                "a.*.com",
                "a..com",
                "203.0.113.256",
                "a.com:80",
                "http://a.com",
                "a b",
            )
        ),
        (["a" * 64 + ".com"], [ALL], "cannot allow"),
        (["203.0.113.1 }\nflush ruleset"], [ALL], "cannot allow"),
    ],
)
def test_bad_rules_are_refused(allow, deny, complaint):
    with pytest.raises(InvalidInput, match=complaint) as caught:
        EgressRules.parse(allow, deny)
    assert caught.value.hint and "\n" not in caught.value.message


def test_the_number_of_rules_is_limited():
    with pytest.raises(LimitExceeded, match=str(MAX_RULES)):
        only(*(f"h{number}.test" for number in range(MAX_RULES + 1)))


@pytest.mark.parametrize(
    ("name", "allowed"),
    [
        ("exact.test", True),
        ("www.exact.test", False),
        ("wild.test", False),
        ("a.wild.test", True),
        ("a.b.wild.test", True),
        ("notwild.test", False),
        ("a.wild.test.other.test", False),
        (r"a\.wild.test", False),
        ("xn--bcher-kva.test", True),
    ],
)
def test_which_names_a_domain_rule_covers(name, allowed):
    assert (name in AllowedNames(only("Exact.Test.", "*.wild.test", "bücher.test"))) is allowed


@given(st.lists(st.text() | st.ip_addresses().map(str)))
def test_only_addresses_get_into_a_script(entries):
    script = slot_sets(EgressRules(allow=entries, deny=entries), ())
    for line in script.splitlines():
        assert set(line.partition("{")[2]) <= set("0123456789./, }")


def test_the_forms_that_an_operator_may_open():
    entries = ["192.168.1.7/24", "172.16.0.1", "10.1.1.1:80", "Model.Corp:8000", "HOST:1", "localhost:2"]
    policy = Policy.parse(SUBNET, entries)
    assert [str(item) for item in policy.ranges] == ["172.16.0.1/32", "192.168.1.0/24"]
    assert [(str(address), port) for address, port in policy.endpoints] == [("10.1.1.1", 80)]
    assert (policy.names, policy.host_ports) == ({("model.corp", 8000)}, {1, 2})


@pytest.mark.parametrize(
    "entry",
    [
        "",
        "host",
        "model.corp",
        "host:0",
        "host:65536",
        "a:b",
        "10.0.0.0/8:80",
        "fd00::1",
        "127.0.0.0/8",
        "10.0.2.9:80",
    ],
)
def test_a_bad_opening_is_refused(entry):
    with pytest.raises(InvalidInput, match="cannot open"):
        Policy.parse(SUBNET, [entry])


@pytest.mark.parametrize("subnet", ["", "fd00::/64", "10.9.0.0/30", "10.0.0.0/16", "127.1.0.0/16"])
def test_a_bad_subnet_is_refused(subnet):
    with pytest.raises(InvalidInput, match="subnet"):
        Policy.parse(subnet, [])
