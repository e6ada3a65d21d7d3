import random
import shutil

import pytest

import eagle_train
from eagle_train.assess.report.ngram import ngram_passes
from eagle_train.teacher.embedded import EmbeddedTeacher
from tests.assess.test_report import HOSTILE, Page
from tests.support import tiny
from tests.support.runs import cli, cli_json, codes, refused


def test_each_draft_has_the_figures_of_its_own_eval(run_of, run, tmp_path):
    source, heads = run_of("eagle3"), [run_of(kind) / "head" for kind in ("eagle3", "dspark", "dflash")]
    result = cli_json("compare", run / "head", *heads, "ngram", "--from", source, "-k", 4)
    first, *others, ngram = result["drafts"]
    assert [each["kind"] for each in result["drafts"]] == ["eagle3", "eagle3", "dspark", "dflash", "ngram"]
    for head, draft in zip(heads, others, strict=True):
        alone = eagle_train.evaluate(
            head, from_run=source, k=4, incumbent=run / "head", report=tmp_path / "r.html"
        )
        assert (
            draft["name"] == str(head)
            and draft["by_k"] == alone["by_k"]
            and draft["best_k"] == alone["best_k"]
        )
        assert draft["interval"] == alone["comparison"]["head"]["interval"]
        assert draft["difference_interval"] == alone["comparison"]["incumbent"]["gain_interval"]
        assert draft["difference"] == pytest.approx(alone["acceptance_length"] - first["acceptance_length"])
    assert ngram["acceptance_length"] == alone["comparison"]["ngram"]["acceptance_length"]
    assert "difference" not in first and not others[0]["tie"] and result["best"] in map(str, heads)
    assert str(run / "head") not in result["ties"] and "ngram" not in result["ties"]


def test_drafts_within_noise_are_a_tie(long_run, tmp_path):
    near = tmp_path / "near"
    settings = {"head.grow_vocab": False, "train.learning_rate": 1e-4}
    eagle_train.train(from_run=long_run, init=long_run / "head", out=near, epochs=1, settings=settings)
    result = cli(
        "compare",
        long_run / "head",
        near / "head",
        "ngram",
        "--from",
        long_run,
        "--report",
        tmp_path / "r.html",
    )
    assert (
        result.stdout.count(", a tie") == 1
        and "a tie of" in result.stdout
        and "A tie: " in Page(tmp_path / "r.html").text
    )


def test_one_pass_of_the_target_serves_drafts_of_other_layers(mtp_run, mtp_target, tmp_path, monkeypatch):
    target, eagle = mtp_target("glm4_moe"), tmp_path / "eagle"
    eagle_train.train(from_run=mtp_run, out=eagle, epochs=1, settings={"head.kind": "eagle3"})
    short = tiny.write_traffic(tmp_path / "short.jsonl", tiny.conversations(12, seed=5))
    rows = [{"messages": [{"role": "user", "content": f"{at} " + "late " * 55}]} for at in range(3)]
    long = tiny.write_traffic(tmp_path / "long.jsonl", rows)
    options, drafts = {"target": target, "max_tokens": 20}, ["mtp", mtp_run / "head", eagle / "head", "ngram"]
    alone = [
        eagle_train.evaluate(draft, traffic=short, **options)["acceptance_length"] for draft in drafts[:3]
    ]

    asked, generate = [], EmbeddedTeacher.generate
    monkeypatch.setattr(EmbeddedTeacher, "generate", lambda *given: asked.append(1) or generate(*given))
    monkeypatch.setattr(EmbeddedTeacher, "capture", lambda *_: pytest.fail("a second pass"))
    result = eagle_train.compare(drafts, traffic=[short, long], report=tmp_path / "r.html", **options)
    assert asked == [1] and [each["kind"] for each in result["drafts"]] == ["mtp", "mtp", "eagle3", "ngram"]
    for draft, length in zip(result["drafts"], alone, strict=False):
        by_source = {row["name"]: row for row in draft["by_source"]}
        assert by_source[str(short)]["acceptance_length"] == length
        assert [(row["up_to"], row["acceptance_length"]) for row in draft["by_context"]] == [
            (256, length),
            (512, by_source[str(long)]["acceptance_length"]),
        ]
    # Three conversations tell nothing apart.
    assert [row["tie"] for row in result["drafts"][1]["by_context"]] == [False, True]
    assert (
        f"From {long}" in Page(tmp_path / "r.html").text
        and "up to 512 tokens" in Page(tmp_path / "r.html").text
    )


def test_names_stay_text_and_traffic_stays_out(run, target, tmp_path):
    head = shutil.copytree(run / "head", tmp_path / HOSTILE)
    traffic = tiny.write_traffic(head / "chat.jsonl", tiny.conversations(3))
    result = eagle_train.compare(
        ["ngram", head], target=target, traffic=traffic, max_tokens=8, report=tmp_path / "r.html"
    )
    page = Page(tmp_path / "r.html")
    assert (
        not {"script", "img"} & page.tags and "onerror" not in page.attributes and str(traffic) in page.text
    )
    assert "Be brief" not in page.text + str(result) and "not_run" in codes(result) and result["ties"]


def test_ngram_alone_needs_no_head(target, traffic):
    result = eagle_train.compare("ngram", target=target, traffic=traffic, limit=4, max_tokens=8)
    assert result["best"] == "ngram" and result["replies"] > 1


def test_a_wrong_draft_is_refused_before_the_target_is_asked(run, target, traffic, monkeypatch):
    monkeypatch.setattr(EmbeddedTeacher, "__init__", lambda *_: pytest.fail("the target was loaded"))
    assert "declares no MTP layer" in refused(
        "compare", run / "head", "mtp", "--target", target, "--traffic", traffic
    )


def test_ngram_pays_only_for_the_drafts_that_it_makes():
    #         prompt              | 2 3 has matched: 4 5 6 are drafted; nothing matches after 9 or 8
    assert ngram_passes([1, 2, 3, 4, 5, 6, 2, 3, 4, 5, 9, 8, 7], 7, [3]) == [([2, 0, 0], 3)]
    unrepeated = random.Random(0).sample(range(999), 50)
    assert ngram_passes(unrepeated, 10, [1, 7]) == [([0] * 39, 0)] * 2
