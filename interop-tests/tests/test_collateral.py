"""The hub fetches, keeps and refreshes the vendors' collateral."""

import base64
import concurrent.futures
import json

import pytest

from harness.attesting import Exchange
from harness.hub import CHECKOUT, TRIAL, eventually
from harness.partner import refusal
from harness.vendors import CRL, QE, VCEK, Vendors, amd_crl, rated, signed

EVIDENCE = CHECKOUT.parent / "shared/evidence"
AGENTS = f'[agents.guarded]\ndescription = "Echo."\ncommand = ["cat"]\nattestation = "trial"\n{TRIAL}'


@pytest.fixture
def vendors():
    with Vendors() as server:
        yield server


@pytest.fixture
def start(new_hub, vendors):
    def started(settings=""):
        hub = new_hub(f"{vendors.config}{settings}\n{AGENTS}").start()
        hub.partner = hub.admit("guarded")
        return hub

    return started


def sending(hub, *files, platform="simulated", keep=0):
    """Evidence with the first `keep` of its own collateral files, and these."""
    exchange = Exchange(hub, hub.partner, platform=platform)
    more = [json.dumps(file).encode() if isinstance(file, dict) else file for file in files]
    exchange.body["evidence"]["collateral"][keep:] = [base64.b64encode(file).decode() for file in more]
    return exchange


def verdict(exchange):
    response = exchange.submit()
    return "accepted" if response.is_success else refusal(response)[1]


def held(hub):
    return {item["key"]: item for item in json.loads(hub.cli("collateral", "list", "--json").stdout)}


@pytest.mark.parametrize(("platform", "items"), [("simulated", 3), ("simulated-tdx", 4)])
def test_bare_evidence_costs_one_fetch_of_each_item_and_outlives_an_outage(start, vendors, platform, items):
    hub = start()
    exchanges = [sending(hub, platform=platform) for _ in range(5)]
    vendors.open.clear()
    with concurrent.futures.ThreadPoolExecutor(5) as pool:
        verdicts = pool.map(verdict, exchanges)
        eventually(lambda: vendors.seen)
        vendors.open.set()
        assert set(verdicts) == {"accepted"}
    assert (
        len(vendors.seen) == len(held(hub)) == len(hub.log(kind="collateral_stored", simulated=True)) == items
    )

    vendors.pages.clear()
    hub.kill()
    assert verdict(sending(hub.start(), platform=platform)) == "accepted" and len(vendors.seen) == items


def test_once_its_copy_has_expired_the_hub_warns_and_fails_closed_until_the_vendor_is_back(start, vendors):
    hub = start('refresh = "1s"')
    exchange = sending(hub, keep=2)
    vendors.pages[CRL] = amd_crl(-1000, expires=5), {}
    assert verdict(exchange) == "accepted"
    vendors.pages[CRL] = 500, {}
    eventually(lambda: "Milan/crl is expir" in hub.stderr() and "the hub's copy counts until" in hub.stderr())
    eventually(lambda: held(hub)["simulated/amd/Milan/crl"]["status"] == "expired")
    assert refusal(sending(hub, keep=2).submit()) == (503, "collateral_unavailable")
    vendors.pages[CRL] = amd_crl(-10), {}
    eventually(lambda: verdict(sending(hub, keep=2)) == "accepted")


def test_a_revocation_arrives_in_the_background_and_nobody_can_take_it_back(start, vendors):
    hub = start('refresh = "1s"')
    assert verdict(sending(hub)) == "accepted"
    old, vendors.pages[CRL] = vendors.pages[CRL], (amd_crl(-10, revoked=True), {})
    eventually(lambda: len(hub.log(kind="collateral_stored")) == 4)
    assert vendors.fetches(VCEK) == 1

    vendors.pages[CRL], before = old, vendors.fetches(CRL)
    eventually(lambda: vendors.fetches(CRL) > before + 1)
    (hub.folder / "old.crl").write_bytes(old[0])
    assert "stored 0" in hub.cli("collateral", "import", "old.crl").stdout
    assert verdict(sending(hub)) == verdict(sending(hub, old[0], keep=2)) == "certificate_revoked"
    hub.cli("collateral", "forget", "simulated/amd/Milan/crl")
    assert verdict(sending(hub, old[0], keep=2)) == "accepted"


def test_what_one_attester_has_shown_holds_for_the_next_and_a_forgery_for_none(start, vendors):
    hub = start("offline = true")
    forged = bytearray(amd_crl(-5, revoked=True))
    forged[-1] ^= 1
    assert verdict(sending(hub, bytes(forged), keep=2)) == "crl_signature"
    assert verdict(sending(hub, amd_crl(3600, revoked=True), keep=2)) == "crl_missing"
    assert verdict(sending(hub, keep=4)) == "accepted"
    assert (
        verdict(sending(hub, amd_crl(-5, revoked=True), keep=2))
        == verdict(sending(hub, keep=4))
        == "certificate_revoked"
    )

    def tdx(intel):
        return verdict(sending(hub, intel, platform="simulated-tdx"))

    assert tdx(rated(vendors.intel, -50, number=2, status="OutOfDate")) == "tcb_out_of_date"
    assert tdx(rated(vendors.intel, -5, number=1)) == "tcb_out_of_date"
    assert (
        tdx(rated(vendors.intel, -5, number=3) | {"tcb_info_signature": "11" * 64}) == "collateral_signature"
    )
    assert vendors.seen == []


def test_a_partner_cannot_hold_others_to_intels_early_evaluation(start, vendors):
    hub = start()
    assert verdict(sending(hub, platform="simulated-tdx")) == "accepted"
    early = rated(vendors.intel, -5, number=2, status="OutOfDate")
    assert verdict(sending(hub, early, platform="simulated-tdx")) == "tcb_out_of_date"
    assert verdict(sending(hub, platform="simulated-tdx")) == "accepted"


def test_one_attesters_padding_reaches_no_other(start, vendors):
    hub = start("offline = true")
    chain = vendors.intel["tcb_info_issuer_chain"] + "padding " * 4000
    padded = vendors.intel | {"tcb_info_issuer_chain": chain}
    assert verdict(sending(hub, padded, platform="simulated-tdx")) == "accepted"
    items = json.loads(hub.cli("collateral", "export").stdout)["items"]
    assert len(items) == 4 and not any(b"padding" in base64.b64decode(item["file"]) for item in items)


def test_an_import_replaces_an_attesters_copy_of_the_same_edition(start, vendors):
    hub, sent = start("offline = true"), rated(vendors.intel, -5)
    assert verdict(sending(hub, sent, platform="simulated-tdx")) == "accepted"
    clean = hub.write("clean.json", json.dumps(signed(sent, json.loads(sent["tcb_info"]))))
    assert "stored 1" in hub.cli("collateral", "import", clean).stdout
    assert "stored 0" in hub.cli("collateral", "import", clean).stdout


def test_a_signers_certificate_from_another_time_is_not_kept(start, vendors):
    hub = start("offline = true")
    info = json.loads(vendors.intel["tcb_info"]) | {"issueDate": "1999-01-01T00:00:00Z"}
    early = hub.write("early.json", json.dumps(signed(vendors.intel, info)))
    assert "not valid before" in hub.cli("collateral", "import", early, status=1).stderr


def test_nothing_is_kept_of_evidence_that_fails_or_is_under_an_untrusted_root(start, new_hub, vendors):
    hub = start("offline = true")
    assert verdict(Exchange(hub, hub.partner, nonce="old")) == "binding_mismatch" and held(hub) == {}
    hub = new_hub(AGENTS.replace('roots = ["simulated"]', "")).start()
    hub.partner = hub.admit("guarded")
    revoking = sending(hub, amd_crl(-5, revoked=True), keep=2)
    assert not revoking.submit().is_success and held(hub) == {}


def test_attesters_add_only_so_much_that_is_simulated(start, vendors):
    hub, info = start("offline = true"), json.loads(vendors.intel["tcb_info"])
    large = signed(vendors.intel, info | {"more": "x" * 70_000})
    assert verdict(sending(hub, large, platform="simulated-tdx")) == "accepted" and len(held(hub)) == 3
    others = (signed(vendors.intel, info | {"fmspc": f"{n:012X}"}) for n in range(61))
    files = [hub.write(f"{n}.json", json.dumps(other)) for n, other in enumerate(others)]
    hub.cli("collateral", "import", *files)
    assert verdict(sending(hub, keep=4)) == "accepted" and len(held(hub)) == 64


def test_an_attesters_edition_does_not_stand_for_the_vendors(start, vendors):
    hub, old = start(), amd_crl(-1000)
    vendors.pages[CRL] = amd_crl(-10, revoked=True), {}
    assert verdict(sending(hub, old, keep=2)) == "certificate_revoked"

    hub, revoking, vendors.pages[CRL] = start(), vendors.pages[CRL], (500, {})
    assert verdict(sending(hub, old, keep=2)) == verdict(sending(hub, keep=2)) == "accepted"
    hub.kill()
    vendors.pages[CRL] = revoking
    assert verdict(sending(hub.start(), old, keep=2)) == "certificate_revoked"


def test_the_vendor_is_asked_once_even_if_its_edition_is_older(start, vendors):
    hub, vendors.pages[CRL] = start(), (amd_crl(-1000), {})
    assert verdict(sending(hub, amd_crl(-5), keep=2)) == "accepted"
    hub.kill()
    assert verdict(sending(hub.start(), keep=2)) == "accepted" and vendors.fetches(CRL) == 1


def test_an_answer_that_is_forged_or_for_something_else_is_not_kept(start, vendors):
    body, headers = vendors.pages[vendors.tcb]
    for page in (body.replace(b"UpToDate", b"OutOfDate"), headers), (body, {}), vendors.pages[QE]:
        hub, vendors.pages[vendors.tcb] = start(), page
        assert verdict(sending(hub, platform="simulated-tdx")) == "collateral_unavailable"
        assert len(held(hub)) == 3


def test_a_vendor_that_asks_for_a_pause_gets_it(start, vendors):
    hub = start('refresh = "1s"')
    vendors.pages[VCEK] = 429, {"Retry-After": "600"}
    assert verdict(sending(hub)) == "collateral_unavailable"
    for exchange in sending(hub, keep=2), sending(hub, platform="simulated-tdx"):
        assert "asks for a pause" in exchange.submit().json()["error"]["message"]
    assert len(vendors.seen) == 1 and verdict(sending(hub, keep=4)) == "accepted"


def test_an_export_carries_collateral_to_a_hub_with_no_network(start, new_hub, vendors):
    connected, isolated = new_hub(vendors.config + AGENTS), start("offline = true")
    reports = [
        connected.write(name, json.dumps(sending(isolated, platform=name).body["evidence"]))
        for name in ("simulated", "simulated-tdx")
    ]
    assert verdict(sending(isolated)) == "collateral_missing"
    assert "offline" in isolated.cli("collateral", "fetch", status=2).stderr and vendors.seen == []
    connected.cli("collateral", "fetch", *reports)
    export = json.loads(connected.cli("collateral", "export").stdout)

    last = export["items"][-1]
    signed = base64.b64decode(last["file"])
    changed = base64.b64encode(signed[:-1] + bytes([signed[-1] ^ 1])).decode()
    bad = isolated.write(
        "bad.json", json.dumps(export | {"items": [*export["items"], last | {"file": changed}]})
    )
    assert "bad.json" in isolated.cli("collateral", "import", bad, status=1).stderr and held(isolated) == {}
    (isolated.folder / "good.json").write_text(
        json.dumps(export | {"items": export["items"][::-1]}), "utf-16"
    )
    assert "stored 7" in isolated.cli("collateral", "import", "good.json").stdout
    assert verdict(sending(isolated)) == verdict(sending(isolated, platform="simulated-tdx")) == "accepted"


def test_a_flood_of_bad_evidence_is_cut_off_and_stops_nobody_else(start):
    hub = start()
    admitted, exchange = Exchange(hub, hub.partner).attested(), sending(hub, keep=4)

    def again():
        exchange.body["nonce"] = hub.partner.post(f"{exchange.path}/challenge").json()["nonce"]
        return verdict(exchange)

    assert [again() for _ in range(62)] == ["binding_mismatch"] * 60 + ["too_many_appraisals"] * 2
    assert (
        admitted.send("guarded")["artifacts"] and verdict(Exchange(hub, hub.admit("guarded"))) == "accepted"
    )


def test_a_flood_that_never_comes_to_appraisal_is_cut_off_too(start):
    hub = start()
    exchange = sending(hub, keep=4)
    spent = exchange.body | {"nonce": "made up"}
    for body, code in ({"nonce": "n"}, "invalid_evidence"), (spent, "invalid_nonce"):
        exchange.body = body
        assert {verdict(exchange) for _ in range(30)} == {code}
    exchange.body = {}
    assert refusal(exchange.submit()) == (429, "too_many_appraisals")


@pytest.mark.parametrize(
    ("case", "product", "id_bytes", "levels"),
    [
        ("snp-milan-v2", "Milan", 64, {"blSPL": 0, "teeSPL": 1, "snpSPL": 6, "ucodeSPL": 7}),
        ("snp-genoa-v3", "Genoa", 64, {"blSPL": 0, "teeSPL": 1, "snpSPL": 6, "ucodeSPL": 7}),
        ("snp-turin-v5", "Turin", 8, {"fmcSPL": 0, "blSPL": 1, "teeSPL": 2, "snpSPL": 3, "ucodeSPL": 7}),
    ],
)
def test_a_real_vcek_is_asked_for_as_amds_clients_ask(
    needs, new_hub, vendors, case, product, id_bytes, levels
):
    needs(EVIDENCE.is_dir(), "../shared/evidence")
    hub, report = new_hub(vendors.config), (EVIDENCE / case / "report.bin").read_bytes()
    query = "&".join(f"{name}={report[0x180 + byte]}" for name, byte in levels.items())
    chip = f"{report[0x1A0 : 0x1A0 + id_bytes].hex()}?{query}"
    vendors.pages = {f"/vcek/v1/{product}/{chip}": ((EVIDENCE / case / "vek.der").read_bytes(), {})}
    assert (
        f"amd/{product}/crl"
        in hub.cli("collateral", "fetch", EVIDENCE / case / "report.bin", status=1).stderr
    )
    assert (
        list(held(hub)) == [f"amd/{product}/vcek/{chip}"] and vendors.fetches(f"/vcek/v1/{product}/crl") == 1
    )


def test_real_collateral_is_fetched_imported_and_never_rolled_back(needs, new_hub, vendors):
    needs(EVIDENCE.is_dir(), "../shared/evidence")
    hub, old, new = new_hub(vendors.config), EVIDENCE / "tdx-v4-uptodate", EVIDENCE / "tdx-v4-outofdate"
    vendors.serve_intel(json.loads((old / "collateral.json").read_text()))
    hub.cli("collateral", "fetch", old / "quote.bin")
    key = "intel/tcb/B0C06F000000"
    assert (held(hub)[key]["number"], held(hub)[key]["status"], len(held(hub))) == (17, "expired", 4)
    amd = [EVIDENCE / "snp-milan-v5" / name for name in ("vek.der", "crl.der", "ark.pem", "ask.pem")]
    assert "stored 7" in hub.cli("collateral", "import", new / "collateral.json", *amd).stdout
    hub.cli("collateral", "fetch", old / "quote.bin", status=None)
    assert held(hub)[key]["number"] > 17 and vendors.fetches(vendors.tcb) == 2


def test_a_newer_real_edition_is_kept_though_its_evidence_is_refused(needs, start):
    needs(EVIDENCE.is_dir(), "../shared/evidence")
    hub, old, new = start("offline = true"), EVIDENCE / "tdx-v4-uptodate", EVIDENCE / "tdx-v4-outofdate"
    hub.cli("collateral", "import", old / "collateral.json")
    exchange = sending(hub, (new / "collateral.json").read_bytes(), platform="simulated-tdx")
    exchange.body["evidence"]["report"] = base64.b64encode((new / "quote.bin").read_bytes()).decode()
    before = held(hub)["intel/pck-crl/platform"]["issued"]
    assert exchange.submit().status_code == 403 and held(hub)["intel/pck-crl/platform"]["issued"] > before
