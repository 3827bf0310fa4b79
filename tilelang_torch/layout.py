"""Layouts for T.annotate_layout."""

from .language.layouts import Fragment, Layout, make_swizzled_layout

__all__ = ["Fragment", "Layout", "make_swizzled_layout"]
