"""Schemas, instances and grammar engines, for the tests of structured output and for tools/compare_grammars.py."""
