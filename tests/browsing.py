"""Helps for the tests of the web page."""

from playwright.sync_api import expect

expect.set_options(timeout=30_000)

HOSTILE = (
    '<script>window.hacked = 1</script><img src="/seen.png" onerror="window.hacked = 1"> **bold** '
    "![pixel](http://127.0.0.1:1/seen.png) [click](javascript:window.hacked=1) <iframe src='/seen'></iframe>"
)


def press(page, name):
    page.get_by_role("button", name=name, exact=True).first.click()


def press_by_keyboard(page, name, role="button"):
    control = page.get_by_role(role, name=name, exact=True).first
    expect(control).to_be_enabled()
    for _ in range(100):
        if control.evaluate("control => control === document.activeElement"):
            return page.keyboard.press("Enter")
        page.keyboard.press("Tab")
    raise AssertionError(f"Tab does not reach {name}")


def open_tab(page, name):
    page.get_by_role("link", name=name, exact=True).click()


def holds_as_text(page, *selectors):
    """Each place shows the hostile text, nothing was made of it, and the page fits a phone."""
    for selector in selectors:
        expect(page.locator(selector).filter(has_text="<script>window.hacked").first).to_be_visible()
    assert (
        page.locator("main :is(script, img:not([src^=blob]), iframe, b, i, [href^=javascript])").count() == 0
    )
    size = page.viewport_size
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("[window.hacked, document.documentElement.scrollWidth]") == [None, 360]
    page.set_viewport_size(size)
