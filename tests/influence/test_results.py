import csv
from html.parser import HTMLParser

import pytest
import torch

from lightning_lora.influence.findings import Findings, ScoredRows
from lightning_lora.influence.report import summarize
from lightning_lora.influence.results import save_findings
from lightning_lora.influence.scoring import Influence
from lightning_lora.rows import RowText

TEXTS = ["<script>alert(1)</script>", "=HYPERLINK(1)", 'a, "b"\nc {{ 7 * 7 }}', "مرحبا \x1b[2J"]


@pytest.fixture
def findings():
    def rows(ids):
        texts = [
            RowText("<b>.jsonl", row + 1, "@group", {"prompt": text, "response": text})
            for row, text in zip(ids, TEXTS, strict=False)
        ]
        return ScoredRows(torch.tensor(ids), torch.ones(len(ids)), torch.ones(len(ids), dtype=torch.int64), texts, [])

    influence = Influence(torch.tensor([[1.0, -3.0, 2.0, -1.0]]), torch.ones(4), torch.ones(1), None)
    settings = {"estimator": "dot", "model": "<i>"}
    return Findings(influence, rows([0, 2, 3, 7]), rows([0]), {0: "<img src=x>"}, "cosine", "trusted", settings)


def test_the_page_keeps_text_as_text(findings, tmp_path):
    save_findings(tmp_path, findings)
    tags, texts = set(), []
    parser = HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), texts.append
    parser.feed((tmp_path / "report.html").read_text(encoding="utf-8"))
    assert not tags & {"script", "img", "link", "b", "i"}
    assert {*TEXTS, "<img src=x>", "<b>.jsonl", "<i>"} <= set(texts)


def test_the_csv_keeps_text_as_text(findings, tmp_path):
    save_findings(tmp_path, findings)
    with (tmp_path / "rows.csv").open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["prompt"] for row in rows] == [TEXTS[0], "'" + TEXTS[1], *TEXTS[2:]]
    assert {row["group"] for row in rows} == {"'@group"}
    assert [(row["row"], row["line"], row["harm"]) for row in rows] == [
        ("0", "1", "-1"),
        ("2", "3", "3"),
        ("3", "4", "-2"),
        ("7", "8", "1"),
    ]


def test_the_summary_leads_with_the_most_harmful_row_and_has_no_control_characters(findings):
    summary = summarize(findings)
    assert summary.split("suspect training rows:\n")[1].startswith("  row 2 (line 3), harm 3:")
    assert "row 7 (line 8), harm 1:" in summary
    assert "harm -" not in summary
    assert "\x1b" not in summary
