"""Finding things on the page."""

from playwright.sync_api import expect

expect.set_options(timeout=30_000)  # Only a failure waits that long.


def layer(page, name):
    return page.locator(f'#graph [data-key="layer"][data-value="{name}"]')


def title(row):
    return row.locator("> summary")


def names(part):
    return part.locator("td.name").all_text_contents()


def words(part):
    return [" ".join(text.split()) for text in part.all_inner_texts()]
