import time

import pytest

from dalle_collab.trust import passes
from dalle_collab.trust.keys import Key
from dalle_collab.trust.passes import Credential, Gate, Grant, Orders, Refused

ORGANISER = Key()


def granted(role="trainer", invite="ada", by=None, **more):
    key, above = Key(), by.grants if by else ()
    grant = Grant(holder=key.name, invite=invite, name=invite, role=role, expires=None, **more)
    return Credential(key, (*above, (by.key if by else ORGANISER).sign(grant)))


def admit(credential, role="trainer", name="", gate=None):
    peer = Gate(Key(), role, name, ORGANISER.name, credential)
    return (gate or Gate(Key(), "auxiliary", organiser=ORGANISER.name)).admit(peer.identity.name, peer.own_pass())


def test_new_identities_share_the_invite_and_only_a_shared_one_lets_them_choose_a_name():
    personal, shared = granted(), granted(shared=True)
    assert {(one.invite, one.name) for one in (admit(personal, name="x"), admit(personal))} == {("ada", "ada")}
    assert (admit(shared, name="x").invite, admit(shared, name="x").name) == ("ada", "x")


def test_nobody_rises_above_their_grant():
    auxiliary = granted("auxiliary", "eu")
    assert admit(granted(by=auxiliary)).role == "trainer"
    for credential, role in [
        (granted(), "auxiliary"),
        (granted("monitor"), "trainer"),
        (granted(by=granted()), "trainer"),
        (granted("auxiliary", by=auxiliary), "auxiliary"),
    ]:
        with pytest.raises(Refused):
            admit(credential, role)


def test_an_open_run_admits_anyone_but_not_as_an_auxiliary_peer():
    gate = Gate(Key(), "auxiliary", organiser=ORGANISER.name, open_to_all=True)
    assert admit(None, gate=gate).role == "trainer"
    with pytest.raises(Refused):
        admit(None, "auxiliary", gate=gate)


def test_only_the_organisers_latest_orders_count_and_a_ban_reaches_what_was_delegated():
    gate = Gate(Key(), "auxiliary", organiser=ORGANISER.name)
    with pytest.raises(ValueError, match="organiser"):
        gate.obey(Key().sign(Orders(serial=9)).to_bytes())
    gate.obey(ORGANISER.sign(Orders(serial=2, banned=["eu"])).to_bytes())
    gate.obey(ORGANISER.sign(Orders(serial=1)).to_bytes())
    with pytest.raises(Refused, match="banned"):
        admit(granted(by=granted("auxiliary", "eu")), gate=gate)


def test_a_pass_runs_out_and_renews_itself(monkeypatch):
    gate = Gate(Key(), "trainer", "", ORGANISER.name, granted())
    first, later = gate.own_pass(), time.time() + passes.PASS_SECONDS + 1
    monkeypatch.setattr(time, "time", lambda: later)
    with pytest.raises(Refused, match="out of date"):
        gate.admit(gate.identity.name, first)
    assert gate.admit(gate.identity.name, gate.own_pass()).invite == "ada"
