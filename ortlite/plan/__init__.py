"""The words of a plan, which know no back end: sizes, views and buffers."""
