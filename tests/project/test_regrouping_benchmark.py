"""The benchmark of regrouping runs, and counts rightly. No time is asserted."""

import logging

from benchmarks import regrouping
from tests.harness.command import rows_of_table


def test_it_counts_the_tokens_of_each_contender(tmp_path, monkeypatch, capsys, request):
    request.addfinalizer(lambda: logging.disable(logging.NOTSET))
    (tmp_path / "text.txt").write_text("\n".join("word " * words for words in (30, 2, 2, 2, 2, 2, 2, 2)))
    arguments = [str(tmp_path / "text.txt"), "--model=tiny", "--rows=4", "--accumulation=2"]
    monkeypatch.setattr("sys.argv", ["regrouping", *arguments])
    regrouping.main()
    epoch, training = map(rows_of_table, capsys.readouterr().out.split("tiny on cpu"))
    for table in (epoch, training):
        assert [(row["Real tokens"], row["With padding"]) for row in table] == [("44", "128"), ("44", "44")]
    assert epoch[1]["Times fewer tokens"] == "2.91"
