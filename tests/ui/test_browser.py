"""Real JupyterLab in Chromium, opened as `tcwork lab` opens it."""

import nbformat
import pytest

import tcwork as tc
from tcwork.commands.bench import browser
from tcwork.kinds import KINDS
from tcwork.model.experiment import describe_fields
from tcwork.sources.machine import LAB_UPLOAD_BYTES
from tcwork.ui import words
from tests.support.routes import fields_to_choose, route_through, summary_of

pytestmark = [pytest.mark.browser, pytest.mark.xdist_group("page")]  # so that JupyterLab starts once


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("lab")


@pytest.fixture(scope="module")
def page(folder):
    from playwright.sync_api import expect

    expect.set_options(timeout=60_000)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TCWORK_MODE", "replay")
        for variable in ("TCWORK_COUNTERS", "TCWORK_RECORDING"):
            patch.delenv(variable, raising=False)
        with browser.open_workbook(folder) as page:
            browser.open_notebook(page, "playground.ipynb")
            browser.run_all(page)
            expect(page.locator(".jp-OutputArea-output", has_text="Healthy: a whole matrix  ")).not_to_have_count(0)
            expect(page.locator(".tcw-panel .tcw-verdict")).to_have_count(len(KINDS))
            yield page


def open_panel(page, kind):
    panel = page.locator(f".tcw-{kind}")
    panel.evaluate("panel => panel.scrollIntoView({block: 'center'})")
    return panel


def test_changing_the_layout_changes_the_verdict_and_the_fix_works(page):
    from playwright.sync_api import expect

    panel = open_panel(page, "conv")
    verdict, layout = panel.locator(".tcw-verdict"), panel.locator(".tcw-field-layout select")
    panel.locator("select").first.select_option(label="Healthy INT8")
    expect(verdict).to_have_text("✓ Tensor Cores ran.")
    assert panel.locator("select").evaluate_all("menus => menus.every(menu => menu.selectedIndex >= 0)")

    layout.select_option(label="NCHW")
    expect(verdict).to_contain_text("Refused")
    expect(panel).to_contain_text("CUDNN_STATUS_NOT_SUPPORTED")
    expect(panel).to_contain_text("Recorded on NVIDIA H100")

    panel.get_by_role("button", name="Apply fix").click()
    expect(verdict).to_have_text("✓ Tensor Cores ran.")
    expect(layout).to_have_value("NHWC")
    expect(panel).to_contain_text("Fix applied")
    expect(panel.locator(".js-plotly-plot")).to_contain_text("Earlier: NCHW")
    expect(panel.locator(".js-plotly-plot .bars path").first).to_be_visible()


@pytest.mark.parametrize("kind", KINDS)
def test_every_preset_fits_the_screen_and_so_does_the_code(page, kind):
    from playwright.sync_api import expect

    panel = open_panel(page, kind)
    room = page.locator(".jp-WindowedPanel-outer").first.bounding_box()["height"]
    presets = KINDS[kind].presets
    for shown, drawing_ms in ((presets, 500), (presets[::3], 150)):  # with the plot, and then with the code
        for preset in shown[::-1]:  # the failures come last, under a full history
            panel.locator("select").first.select_option(label=preset.title)
            expect(panel.locator(".tcw-verdict")).to_contain_text(words.headline(tc.run(preset.experiment))[1])
            page.wait_for_timeout(drawing_ms)
            assert panel.bounding_box()["height"] <= room, preset.title
        panel.get_by_role("button", name="Show code").click()
    expect(page.locator("[data-mime-type='application/vnd.jupyter.stderr']")).to_have_count(0)


@pytest.mark.parametrize("kind", KINDS)
def test_each_type_of_control_gives_the_result_of_its_new_value(page, kind):
    from playwright.sync_api import expect

    panel = open_panel(page, kind)
    last_of_each_type = {spec.control: name for name, spec in fields_to_choose(kind).items()}  # often a hidden one
    for field in last_of_each_type.values():
        preset, moves = route_through(kind, field)
        panel.locator("select").first.select_option(label=preset.title)
        expect(panel).to_contain_text(summary_of(preset.experiment))
        for name, experiment in moves:
            spec, value = experiment.specs()[name], getattr(experiment, name)
            control = panel.locator(f".tcw-field-{name}").locator("select, input")
            if spec.control == "flag":
                control.set_checked(value)
            else:
                control.select_option(label=spec.captions[spec.options.index(value)] if spec.options else str(value))
            expect(panel).to_contain_text(summary_of(experiment))


@pytest.mark.parametrize("kind", KINDS)
def test_pasted_settings_move_the_controls(page, kind):
    from playwright.sync_api import expect

    panel, wanted = open_panel(page, kind), KINDS[kind].presets[0].experiment
    panel.locator("select").first.select_option(label=KINDS[kind].presets[-1].title)
    expect(panel).to_contain_text(summary_of(KINDS[kind].presets[-1].experiment))
    box = panel.locator(".tcw-typed input")
    box.fill(describe_fields(wanted.fields()).upper())
    box.press("Enter")
    expect(panel).to_contain_text(summary_of(wanted))
    expect(box).to_have_value("")


def test_keys_pressed_on_a_menu_stay_in_the_panel(page):
    from playwright.sync_api import expect

    panel, cells = open_panel(page, "conv"), page.locator(".jp-Cell").count()
    panel.locator("select").first.select_option(label="Healthy FP16")
    dtype = panel.locator(".tcw-field-dtype select")
    expect(dtype).to_have_value("fp16")
    dtype.focus()
    page.keyboard.press("ArrowDown")
    expect(dtype).to_have_value("bf16")
    for key in "rbmdd":
        page.keyboard.press(key)
    page.wait_for_timeout(1500)  # JupyterLab waits for a second key
    expect(dtype).to_be_focused()
    assert (page.locator(".jp-Cell").count(), page.locator(".jp-RawCell").count()) == (cells, 0)


@pytest.mark.parametrize("kind", KINDS)
def test_the_verdict_and_the_button_fit_a_small_screen_together(page, kind):
    from playwright.sync_api import expect

    usual = page.viewport_size
    page.set_viewport_size({"width": 1280, "height": 720})
    panel, preset = open_panel(page, kind), KINDS[kind].presets[0]
    panel.locator("select").first.select_option(label=preset.title)
    expect(panel).to_contain_text(summary_of(preset.experiment))
    panel.evaluate("panel => panel.scrollIntoView({block: 'start'})")
    for part in (panel.locator(".tcw-verdict"), panel.get_by_role("button", name="Apply fix")):
        expect(part).to_be_in_viewport(ratio=1)
    page.set_viewport_size(usual)


def test_nothing_in_a_playground_is_cut_off_or_overlaps(page):
    assert browser.layout_faults(page) == []


def test_a_double_click_applies_one_fix_and_the_last_fix_leaves_the_focus_in_the_panel(page):
    from playwright.sync_api import expect

    panel, preset = open_panel(page, "gemm"), KINDS["gemm"].presets[0]
    panel.locator("select").first.select_option(label=preset.title)
    expect(panel).to_contain_text(summary_of(preset.experiment))
    button, result = panel.get_by_role("button", name="Apply fix"), tc.run(preset.experiment).fix().after
    button.click()
    expect(panel).to_contain_text(summary_of(result.experiment))
    expect(button).to_be_enabled()
    button.dispatch_event("click", {"detail": 2})  # a double click's second, after the answer to its first
    while result.fix().worked:
        expect(button).to_be_focused()
        page.wait_for_timeout(200)
        expect(panel).to_contain_text(summary_of(result.experiment))
        page.keyboard.press("Enter")
        result = result.fix().after
        expect(panel).to_contain_text(summary_of(result.experiment))
    expect(button).to_be_disabled()
    page.keyboard.press("Tab")
    expect(panel.get_by_role("button", name="Show code")).to_be_focused()


def test_after_a_restart_a_playground_says_that_its_result_is_stale(page):
    notice = "getComputedStyle(document.querySelector('.tcw-output'), '::before').content.includes('has stopped')"
    assert not page.evaluate(notice)
    page.locator("[data-command='notebook:restart-kernel']").first.click()
    page.locator(".jp-Dialog").get_by_role("button", name="Confirm Kernel Restart").click()
    page.wait_for_function(notice)


def test_a_lesson_takes_a_prediction_and_keeps_its_figures_when_the_window_changes(page):
    from playwright.sync_api import expect

    browser.open_notebook(page, "00-start-here.ipynb")
    browser.run_to_the_end(page)
    page.locator(".tcw-prediction").get_by_role("button", name="About the same").click()
    expect(page.locator(".tcw-prediction")).to_contain_text("Not this time.")

    assert browser.layout_faults(page) == []
    heights = [figure.bounding_box()["height"] for figure in page.locator(".js-plotly-plot").all()]
    assert len(heights) >= 5
    assert min(heights) > 100


def test_a_reopened_lesson_shows_what_the_learner_had_and_what_to_run(page):
    from playwright.sync_api import expect

    expect(page.locator(".tcw-kept:visible")).to_have_count(0)
    with page.expect_response(lambda response: response.request.method == "PUT" and "00-start" in response.url):
        page.locator("[data-command='docmanager:save']").first.click()
    page.locator("[data-command='notebook:restart-kernel']").first.click()
    page.locator(".jp-Dialog").get_by_role("button", name="Confirm Kernel Restart").click()
    page.wait_for_timeout(3000)
    browser.open_notebook(page, "00-start-here.ipynb")

    prediction = page.locator(".tcw-kept:visible", has_text="You chose: About the same.")
    expect(prediction).to_contain_text("Not this time.")
    expect(prediction).to_contain_text("run the cells above")
    expect(page.locator(".tcw-kept:visible", has_text="tc.playground(")).to_contain_text("Tensor Cores")
    error = page.locator(".jp-OutputArea-child", has_text="model not found")
    expect(error.first).to_be_attached()
    assert {part.bounding_box()["height"] for part in error.all()} == {0}


def give(page, box, path, content=None):
    if content is not None:
        path.write_bytes(content)
    with page.expect_file_chooser() as chooser:
        box.get_by_role("button", name="Upload").click()
    chooser.value.set_files(path)


def test_the_boxes_take_an_uploaded_trace_and_pasted_text(page, tmp_path):
    from playwright.sync_api import expect

    from tests.support.traces import SGEMM, mm, op, trace

    browser.open_notebook(page, "08-audit.ipynb")
    browser.run_to_the_end(page)
    upload, paste = page.locator(".tcw-box").all()
    good = trace(mm(SGEMM, dtype="float"), op("aten::<img src=x>", ("mine", 5)))
    for content, said in [(good[:300], "truncated"), (good, "TF32 is switched off")]:
        give(page, upload, tmp_path / "trace.json", content)
        expect(upload).to_contain_text(said)
    expect(upload.locator(".js-plotly-plot")).to_contain_text("<img src=x>")
    expect(upload.locator("img[src=x]")).to_have_count(0)
    paste.locator("textarea").fill("cudnn status 9")
    expect(paste).to_contain_text("CUDNN_LOGLEVEL_DBG")


def test_the_upload_box_takes_a_large_file_refuses_a_larger_one_and_goes_on(page, tmp_path):
    from playwright.sync_api import expect

    from tests.support.traces import FAST, SGEMM, mm, trace

    upload = page.locator(".tcw-box").first
    give(page, upload, tmp_path / "large.json", trace(mm(FAST), padding=" " * 30 * 10**6))
    expect(upload).to_contain_text("large.json")
    expect(upload).to_contain_text("✓ Tensor Cores ran.")

    with (tmp_path / "larger.json").open("wb") as larger:
        larger.truncate(LAB_UPLOAD_BYTES + 1)
    give(page, upload, tmp_path / "larger.json")
    expect(upload).to_contain_text("Too large.")
    expect(upload).to_contain_text("larger.json")
    expect(upload).not_to_contain_text("Tensor Cores ran.")
    give(page, upload, tmp_path / "larger.json", trace(mm(FAST)))
    expect(upload).to_contain_text("✓ Tensor Cores ran.")

    give(page, upload, tmp_path / "next.json", trace(mm(SGEMM, dtype="float"), ("a$x^2$b", 500), gpu_name="H100"))
    upload.get_by_role("button", name="Try tf32-off").click()
    expect(upload.locator(".tcw-panel .tcw-verdict")).to_contain_text("Tensor Cores did not run.")
    expect(upload.locator(".js-plotly-plot").first).to_contain_text("a$x^2$b")
    expect(upload.locator(".tcw-operators").last).to_contain_text("a$x^2$b")
    expect(upload.locator("mjx-container")).to_have_count(0)


def test_the_paste_box_keeps_its_keys_refuses_a_long_text_and_goes_on(page):
    from playwright.sync_api import expect

    cells, code = page.locator(".jp-Cell").count(), 'box = tc.explain(); box.text.limit = 99; box.text.value = "x"; box'
    page.locator(".jp-CodeCell:has(.tcw-box) .cm-content").last.fill(code)
    page.keyboard.press("Control+Enter")
    paste = page.locator(".tcw-box").last
    expect(paste.locator("textarea")).to_have_value("x")
    paste.locator("textarea").fill("cudnn status 9" * 10)
    expect(paste).to_contain_text("Too large.")
    paste.locator("textarea").clear()
    paste.locator("textarea").press_sequentially("cudnn status 9")
    expect(paste).to_contain_text("CUDNN_LOGLEVEL_DBG")
    expect(paste.locator("textarea")).to_have_value("cudnn status 9")
    assert page.locator(".jp-Cell").count() == cells


def test_a_lesson_link_in_the_paste_box_opens_a_tab_and_reloads_nothing(page):
    from playwright.sync_api import expect

    paste = page.locator(".tcw-box").last
    paste.locator("textarea").fill("mat2 shape (1000x4096) must be divisible by 16")
    page.evaluate("window.wasNotReloaded = true")
    paste.get_by_role("link", name="Lesson\N{NO-BREAK SPACE}12").click()
    expect(page.locator(".lm-TabBar-tab", has_text="12-eight-bits")).to_be_visible()
    assert page.evaluate("window.wasNotReloaded")


def test_after_a_restart_a_box_and_a_prediction_say_that_they_no_longer_respond(page):
    page.locator(".lm-TabBar-tab", has_text="08-audit").click()
    notices = """[...document.querySelectorAll('.jp-NotebookPanel:not(.lm-mod-hidden) :is(.tcw-box, .tcw-prediction)')]
        .map(widget => getComputedStyle(widget, '::before').content.includes('has stopped'))"""
    assert page.evaluate(notices) == [False] * 3
    page.locator("[data-command='notebook:restart-kernel']:visible").first.click()
    page.locator(".jp-Dialog").get_by_role("button", name="Confirm Kernel Restart").click()
    page.wait_for_function(f"{notices}.every(Boolean)")
    page.locator(".jp-StatusBar-TextItem", has_text="| Idle").wait_for()  # the server cannot stop in mid-restart


LIKE_COLAB = """
import threading, tcwork as tc
from tcwork.sources import choice, live
session, send = get_ipython().kernel.session, get_ipython().kernel.session.send
def unless_from_a_thread(stream, kind, *arguments, **named):
    answers_a_request = threading.current_thread().name.startswith(("MainThread", "subshell"))
    if answers_a_request or not str(kind).startswith("comm_"):
        return send(stream, kind, *arguments, **named)
session.send = unless_from_a_thread
on_a_gpu = choice.imposed(live.Live(live.Worker("tests.support.fake_worker")))
on_a_gpu.__enter__()
tc.playground(tc.Matmul(dtype="fp32"))
"""


def test_a_live_playground_needs_no_update_from_a_thread(page, folder):
    from playwright.sync_api import expect

    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(LIKE_COLAB)])
    notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python"}
    nbformat.write(notebook, folder / "workbook" / "live.ipynb")
    browser.open_notebook(page, "live.ipynb")
    page.locator(".jp-CodeCell .cm-content").first.click()
    page.keyboard.press("Control+Enter")
    panel = page.locator(".tcw-matmul").first
    expect(panel).to_contain_text("Live on NVIDIA H100")
    panel.get_by_role("button", name="Apply fix").click()
    expect(panel.locator(".tcw-verdict")).to_have_text("✓ Tensor Cores ran.")
    expect(panel.locator(".js-plotly-plot")).to_contain_text("Earlier")
    expect(panel.locator(".tcw-busy")).to_have_count(0)


def test_after_a_reload_the_saved_copy_still_follows_and_a_shutdown_is_shown(page):
    from playwright.sync_api import expect

    with page.expect_response(lambda response: response.request.method == "PUT" and "live.ipynb" in response.url):
        page.locator("[data-command='docmanager:save']").first.click()
    page.reload()
    panel = page.locator(".tcw-matmul").first
    panel.locator(".tcw-field-dtype select").select_option(label="bf16")
    expect(page.locator(".tcw-kept").first).to_contain_text("dtype='bf16'")

    notice = "getComputedStyle(document.querySelector('.tcw-output'), '::before').content.includes('has stopped')"
    assert not page.evaluate(notice)
    page.get_by_role("menuitem", name="Kernel", exact=True).click()
    page.locator(".lm-Menu-item[data-command='kernelmenu:shutdown']").click()
    page.wait_for_function(notice)
