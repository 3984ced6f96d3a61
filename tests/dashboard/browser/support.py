import pytest

# Each file of tests takes these marks. They share one process, so that only one browser is started.
IN_BROWSER = [pytest.mark.slow, pytest.mark.xdist_group("browser")]


def act(page, button, **fields):
    """Presses a button, fills in its dialog by field name, and confirms."""
    page.get_by_role("button", name=button, exact=True).click()
    dialog = page.get_by_role("dialog")
    for name, value in fields.items():
        field = dialog.locator(f"[name={name}]")
        field.select_option(value) if name in ("queue_name", "per_group") else field.fill(value)
    dialog.get_by_role("button").last.click()
    return dialog


def poll(page):
    """Returns once the page has taken in what a poll would bring."""
    page.evaluate("import('./static/live.js').then((live) => live.refreshAll())")
