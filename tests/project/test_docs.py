"""The programs in the documentation, which check themselves."""

from support import pages
from support.helpers import each


@each("page", pages.TESTED)
def test_the_program_of_a_page_runs(page, tmp_path):
    pages.run_program(pages.program_of(page), tmp_path)
