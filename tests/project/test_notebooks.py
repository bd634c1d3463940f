"""The notebooks run as committed in a real kernel, and what their prose claims holds."""

import inspect
import re

import nbformat
import pytest

from scripts.refresh_notebooks import METADATA, NOTEBOOKS, PICTURE, ROOT, execute, main, pictures, plots

each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def accumulation(train_rows, BATCH, UPDATES, SPLITS, Stock, Exact, models, curves, distance, reported):
    lengths = [len(row) for row in train_rows[:BATCH]]
    assert max(lengths) > 5 * min(lengths)
    assert len(train_rows) >= BATCH * UPDATES

    one_batch, wanted = models[Stock][1], curves[Stock][1]
    assert wanted[UPDATES] < 0.9 * wanted[min(wanted)]
    for split in SPLITS:
        assert curves[Exact][split] == pytest.approx(wanted, rel=1e-4)
        assert distance(models[Exact][split], one_batch) < 1e-4
        assert split == 1 or distance(models[Stock][split], one_batch) > 0.05
    gaps = [abs(curves[Stock][split][UPDATES] / wanted[UPDATES] - 1) for split in SPLITS]
    assert gaps == sorted(gaps)
    assert gaps[-1] > 0.03

    assert list(reported[Exact].values()) == pytest.approx([wanted[UPDATES]] * 3, rel=1e-5)
    assert reported[Stock][128] == pytest.approx(wanted[UPDATES], rel=1e-5)
    assert reported[Stock][1] != pytest.approx(wanted[UPDATES], rel=0.01)


def contrastive(before, after, SPLITS, Stock, Exact, curves):
    assert "coupled rows" in before.diagnoses
    assert after.ok

    one_batch = curves[Stock][1]
    assert one_batch[-1] < one_batch[0] / 4
    for split in SPLITS:
        assert curves[Exact][split] == pytest.approx(one_batch, rel=1e-4)
    ends = [curves[Stock][split][-1] for split in SPLITS]
    assert len(ends) == 4
    assert all(ends[i + 1] > 1.2 * ends[i] for i in range(3))


def masked_diffusion(
    sentences,
    candidates,
    true_log_prob,
    true_perplexity,
    points,
    by_split,
    scores,
    passes,
    MASK,
    decode,
    filled,
    samplers,
):
    assert len(set(sentences)) == len(sentences)
    (_, first, _), (_, last, error) = points[0], points[-1]
    assert first > 1.3 * true_perplexity
    assert true_perplexity - 3 * error < last < 1.05 * true_perplexity
    assert by_split[4] == pytest.approx(by_split[1], rel=1e-4)

    assert candidates["held out"] in sentences[:256]
    assert [sentence in sentences for sentence in candidates.values()] == [True, False, False, False]
    value, stderr = scores[512]
    assert stderr[0] < scores[16].stderr[0] / 3
    assert value[0].item() == pytest.approx(true_log_prob, rel=0.1)
    assert (value[1:] + 5 * stderr[1:] < value[0]).all()

    assert [row.count(MASK) for row in passes] == list(range(13, -1, -1))
    assert all(" so seven " in sentence and sentence.endswith("wolves howl") for sentence in filled)
    assert sum(sentence in sentences for sentence in [decode(passes[-1]), *filled]) >= 4

    shares = [correct for _, correct in samplers.values()]
    assert shares[:5] == sorted(shares[:5])
    assert shares[0] < 0.1
    assert min(shares[4:]) > 0.9
    assert samplers["threshold"][0] < 0.8 * samplers["one a pass"][0]


def own_loss(before, after, SPLITS, Usual, Exact, fits, scores):
    assert not before.ok
    assert before.relative_error > 0.1
    assert "mean of means" in before.diagnoses
    assert after.ok
    assert after.relative_error < 1e-5

    for split in SPLITS:
        assert (fits[Exact][split] - fits[Usual][1]).abs().max() < 1e-4
        assert scores[Exact][split] == pytest.approx(scores[Usual][1], rel=1e-4)
    lab, sensor = ([scores[Usual][split][name] for split in SPLITS] for name in ("val_lab", "val_sensor"))
    assert lab == sorted(lab)
    assert sensor == sorted(sensor, reverse=True)
    assert lab[0] < 0.05 < 0.2 < lab[-1]


# Each runs in its notebook's kernel as a last cell, and gets the variables that it names.
CLAIMS = {claims.__name__: claims for claims in (accumulation, contrastive, masked_diffusion, own_loss)}


def cell_of(claims):
    call = f"{claims.__name__}({', '.join(inspect.signature(claims).parameters)})"
    return nbformat.v4.new_code_cell(f"import pytest\n{inspect.getsource(claims)}\n{call}")


def assert_clean_outputs(notebook):
    assert plots(notebook.cells)
    assert max(map(len, plots(notebook.cells))) < 80_000
    for output in (output for cell in notebook.cells for output in cell.get("outputs", [])):
        assert output.output_type != "error", output
        assert output.get("name") != "stderr", output.text
        assert not re.search(r"(?<!\w)/\w+/|\x1b|\r", output.get("text") or output.data["text/plain"])


@each_notebook
def test_it_runs_and_its_claims_hold(path, tmp_path):
    notebook = nbformat.read(path, as_version=4)
    committed_plots = len(plots(notebook.cells))
    notebook.cells.append(cell_of(CLAIMS[path.stem]))
    execute(notebook, tmp_path)
    assert_clean_outputs(notebook)
    assert len(plots(notebook.cells)) == committed_plots
    assert not list(tmp_path.iterdir())


@each_notebook
def test_it_is_committed_with_the_outputs_of_one_clean_run(path):
    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    assert_clean_outputs(notebook)
    counts = [cell.execution_count for cell in notebook.cells if cell.cell_type == "code"]
    assert counts == list(range(1, len(counts) + 1))
    assert notebook.metadata == METADATA
    assert all(set(cell.metadata) <= {"tags"} for cell in notebook.cells)


@each_notebook
def test_its_links_lead_to_a_file(path):
    prose = "\n".join(cell.source for cell in nbformat.read(path, as_version=4).cells if cell.cell_type == "markdown")
    links = re.findall(r"\]\(([\w./-]+)", prose)
    assert links
    assert [link for link in links if not (path.parent / link).is_file()] == []


def test_the_readme_picture_is_the_notebooks_figure():
    assert pictures(nbformat.read(ROOT / "notebooks" / "accumulation.ipynb", as_version=4)) == [PICTURE.read_bytes()]


def test_refreshing_stores_outputs_and_drops_what_an_editor_added(tmp_path):
    cell = nbformat.v4.new_code_cell("print(6 * 7)", metadata={"tags": ["kept"], "execution": {"started": "noon"}})
    path = tmp_path / "edited.ipynb"
    nbformat.write(nbformat.v4.new_notebook(cells=[cell], metadata={"editor": "some"}), path)
    main([str(path)])
    notebook = nbformat.read(path, as_version=4)
    assert notebook.metadata == METADATA
    assert [(cell.metadata, cell.outputs[0].text) for cell in notebook.cells] == [({"tags": ["kept"]}, "42\n")]
