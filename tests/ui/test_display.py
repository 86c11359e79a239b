"""How results display, without a browser."""

import dataclasses
import json
import re
import sys
from types import SimpleNamespace

import pytest

import tcwork as tc
from tcwork.kinds.conv.experiment import INT8, INT8X32
from tcwork.kinds.graph_matmul.experiment import THIN_K
from tcwork.model.measurement import Attempt, Kernel
from tcwork.ui import display, words
from tcwork.ui.plots.results import kernel_bars
from tcwork.ui.results import details, results_table, summary


def test_wrong_numbers_outrank_the_verdict():
    result = tc.run(tc.Wmma(ldm=17))
    assert result.verdict == "tensor-cores"
    assert words.headline(result) == ("bad", "Wrong numbers, and no error was raised.")
    assert repr(result) == "Wmma(ldm=17): WRONG NUMBERS, ran, tensor-cores; findings: wmma-ldm"


def test_text_from_a_recording_stays_text():
    attack, good = "<img src=x>", tc.run(tc.Conv())
    measurement = dataclasses.replace(
        good.measurement,
        device=dataclasses.replace(good.device, name=attack, versions={attack: attack}),
        kernels=(Kernel(f"cutlass_{attack}", 1.0),),
        reason=attack,
        attempts=(Attempt(attack, attack, attack, attack),),
    )
    result = dataclasses.replace(good, measurement=measurement)
    html = summary(result) + details(result) + results_table(tc.compare({attack: tc.Conv()}))
    assert "<img" not in html.html + json.dumps(kernel_bars([result], [attack]).to_dict())


@pytest.mark.parametrize(
    "experiment", [INT8X32, THIN_K, tc.Wmma(offset=1), INT8.replace(c=133), tc.Conv(c=3), tc.Conv()], ids=repr
)
def test_every_status_displays_with_a_plain_form_that_has_no_timings(monkeypatch, experiment):
    bundles = []
    monkeypatch.setattr(display, "display", lambda bundle, raw: bundles.append(bundle))
    result = tc.run(experiment)
    result._ipython_display_()
    result.fix()._ipython_display_()
    assert bundles[0]["text/plain"] == repr(result)
    assert words.headline(result)[1] in bundles[0]["text/html"]
    assert not any("µs" in bundle["text/plain"] for bundle in bundles)


def test_on_colab_a_figure_is_html_in_which_labels_stay_text(monkeypatch, shown):
    monkeypatch.setitem(sys.modules, "google.colab", SimpleNamespace())
    tc.compare({"</script><img src=x>": tc.Conv()})._ipython_display_()
    assert "Plotly.newPlot" in shown.html
    assert "<img" not in shown.html


def test_the_instructions_shown_are_those_of_the_tile_that_ran():
    small = tc.run(tc.Gemm("1024x1024x1024", rung="tiles"))
    width = small.measurement.resources["bn"]
    assert width < 256
    assert words.remarks(small)[0] == f"The kernel's SASS contains HGMMA.64x{width}x16.F32."


UNSCALED = tc.Matmul(dtype="fp8", b_layout="col_major")


@pytest.mark.parametrize(
    "run",
    [
        lambda: tc.run(UNSCALED.replace(quantize="eager")),
        lambda: tc.sweep(UNSCALED, quantize=["once", "eager"]),
        lambda: tc.compare(tc.Matmul(), UNSCALED.replace(quantize="eager")),
    ],
    ids=["run", "sweep", "compare"],
)
def test_a_setting_without_effect_is_named_with_the_settings_that_it_needs(run, shown):
    run()._ipython_display_()
    assert "<code>quantize</code> has no effect" in shown.html
    offered = re.findall(r"<code>(\w+=\w+)</code>", re.search("To use .*?</div>", shown.html)[0])
    assert offered == ["scale_per=tensor", "scale_per=row"]
    for setting in offered:
        result = tc.run(UNSCALED.replace(setting, quantize="eager"))
        assert "scaling-overhead" in [finding.id for finding in result.findings]


def test_a_setting_that_matters_in_one_run_of_a_sweep_is_not_called_ignored(shown):
    tc.sweep(tc.Matmul(tf32=True), dtype=["fp32", "fp16"])._ipython_display_()
    assert "no effect" not in shown.html


def test_nothing_is_offered_where_no_single_setting_would_do(shown):
    tc.run(tc.Matmul(quantize="eager", fp8_format="e5m2"))._ipython_display_()
    assert "<code>quantize, fp8_format</code> have no effect.</div>" in shown.html
