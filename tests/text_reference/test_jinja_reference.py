"""Our Jinja writes what jinja2 writes, and stops where it stops."""

import random

import pytest
from jinja2 import TemplateError

VARIABLES = {
    "s": "  Héllo, wörld 🦊\n",
    "xs": [3, 1, 2],
    "d": {"b": 1, "a": [True, None, 1.5], "items": "x", "é": {}},
    "people": [{"name": "bo", "age": 7, "at": {"city": "Oslo"}}, {"name": "Al", "age": 9}, {"name": "al", "age": 7}],
    "reals": [0.1, 1e15, 1e16, 1.5e-7, 0.0001, -0.0, 123456789012345678901234567890],
    "odd": "q\"'\\\t\x01\x7f\xa0\u2028",
    "nothing": None,
}

EXPRESSIONS = r"""
1 + 2 * 3 - 4 / 8 ;; -7 // 2 ;; -7 % 3 ;; 7 % -3 ;; 7.5 // 2 ;; -7.5 % 2 ;; 2 ** 3 ** 2 ;; 2 ** -1 ;; -2 | abs ;; +xs[0]
1_000 ;; 1e3 ;; true + 1 ;; 'a' ~ 1 ~ none ~ missing ;; 2 * 3 ~ 4 ;; 'ab' * 2 ;; 2 * [0] ;; xs + [4] ;; 'a' 'b' "c"
'%s is %d%%' % ('x', 3) ;; '%s' | format(xs) ;; '{} {n} {{}}'.format(1, n=2) ;; '{1}{0}'.format('a', 'b')
'\n\t\\\'\x41\u00e9\U0001F98A\101' ;; 1 < 2 < 3 ;; 3 > 2 > 2 ;; 1 == 1.0 ;; [1, 2] < [1, 3] ;; 'b' >= 'a' ;; (1,) == [1]
d == d ;; {'a': 1, 'b': 2} == {'b': 2, 'a': 1} ;; 2 in xs ;; 'wö' in s ;; 'a' not in d ;; 1 in missing ;; not 1 in xs
0 or '' or 'c' ;; 1 and [] and 2 ;; not not xs ;; 'y' if xs else 'n' ;; 'y' if not xs ;; 1 if 0 else 2 if 0 else 3
xs[-1] ;; xs[9] ;; xs.0 ;; xs[::-1] ;; xs[1:] ;; xs[:-1] ;; xs[-9:9:2] ;; xs[2:0:-1] ;; xs[none:2] ;; s[3] ;; s[-2:]
s[::-2] ;; d.b ;; d['items'] ;; d.items is callable ;; d.c ;; nothing.c ;; people[0].at.city ;; d ;; reals
[odd, "it's", s] ;; () ;; (1,) ;; (1, 'a') ;; {'a': {'b': {}}} ;; {1: 2}[1] ;; [1, 2,] ;; dict(a=1)
dict([('a', 1)], b=2) ;; range(3) | list ;; range(5, 0, -2) | list ;; s.strip() ;; s.lstrip() ;; s.rstrip('\n🦊')
s.split() ;; s.split('l') ;; s.split('l', 1) ;; s.rsplit('l', 1) ;; s.split(none, 1) ;; s.rsplit(none, 1) ;; ''.split()
''.split('a') ;; 'a\r\nb\n\nc'.splitlines() ;; s.splitlines(true) ;; s.upper() ;; s.lower() ;; s.title()
'hELLO'.capitalize() ;; s.replace('l', 'L', 2) ;; s.startswith(('x', ' ')) ;; s.endswith('x') ;; s.find('wö')
s.rfind('l') ;; s.count('l') ;; '-'.join(['a', 'b']) ;; '12'.isdigit() ;; ' '.isspace() ;; 'abc'.removeprefix('a')
'abc'.removesuffix('c') ;; xs.index(2) ;; xs.count(1) ;; d.get('c') ;; d.get('c', 5) ;; d.keys() | list
d.values() | list ;; d.items() | list ;; s | length ;; d | count ;; missing | length ;; s | trim ;; 'xax' | trim('x')
nothing | trim ;; xs | string ;; s | list ;; missing | default('z') ;; '' | d('z') ;; '' | default('z', true)
xs | first ;; xs | last ;; [] | first ;; d | first ;; xs | join(', ') ;; people | join('/', attribute='name')
xs | reverse | list ;; s | reverse ;; xs | sort(reverse=true) ;; people | sort(attribute='name') ;; d | dictsort
{'a': 2, 'b': 1} | dictsort(by='value') ;; d | items | list ;; missing | items | list ;; xs | sum
people | sum(attribute='age') ;; xs | max ;; people | min(attribute='age') ;; people | max(attribute='age')
people | map(attribute='name') | unique | list ;; xs | map('string') | list
people | map(attribute='at', default=0) | list ;; people[:1] | map(attribute='at.city') | list
['a b'] | map('replace', ' ', '_') | list ;; xs | select('odd') | list ;; xs | reject('>', 1) | list
d.a | select | list ;; people | selectattr('age', 'equalto', 7) | list ;; people | rejectattr('at') | list
nothing | select | list ;; people | selectattr('name', 'in', ['bo']) | list ;; '42' | int ;; '4.7' | int ;; 'x' | int(9)
'1.5' | float ;; 3 | float ;; 2.5 | round ;; 2.675 | round(2) ;; 2.11 | round(1, 'ceil') ;; 'a\n\nb\n' | indent
'a\n\nb' | indent(2, true, true) ;; odd | e ;; '<&>' | escape ;; s | safe ;; s | upper ;; s | title ;; d | tojson
reals | tojson ;; odd | tojson ;; d | tojson(indent=2) ;; [[], {}] | tojson(indent=1)
d | tojson(sort_keys=true, separators=(',', ':')) ;; (s ~ odd) | tojson(ensure_ascii=true) ;; {1: 2, none: 3} | tojson
6 is divisibleby 3 ;; 3 is even ;; 1 is not eq 2 ;; nothing is sameas none ;; 0 is sameas false ;; 'ab' is lower
'Ab' is upper ;; 1 is in xs ;; missing is defined or 2
"""

TYPE_TESTS = ["defined", "undefined", "none", "boolean", "true", "false", "integer", "float", "number", "string"]
TYPE_TESTS += ["mapping", "iterable", "sequence"]

STATEMENTS = [
    "{% for x in xs %}{{ [loop.index, loop.index0, loop.revindex, loop.revindex0, loop.length] }}{% endfor %}",
    "{% for x in xs %}{{ loop.first }}{{ loop.last }}{{ loop.previtem }}{{ loop.nextitem }}{% endfor %}",
    "{% for x in xs %}{{ loop.cycle('a', 'b') }}{% for y in 'ab' %}{{ loop.index }}{% endfor %}{{ loop.index }}"
    "{% endfor %}",
    "{% for x in xs if x > 1 %}{{ x }}{{ loop.last }}{% endfor %}{% for x in missing %}a{% else %}b{% endfor %}",
    "{% for k, v in d.items() %}{{ k }}={{ v }} {% endfor %}{% for a, (b, c) in [(1, (2, 3))] %}{{ c }}{% endfor %}",
    "{% for x in range(9) %}{% if x == 1 %}{% continue %}{% elif x == 4 %}{% break %}{% endif %}{{ x }}{% endfor %}",
    "{% set a = 1 %}{% for x in xs %}{{ a }}{% set a = a + x %}{{ a }}{% endfor %}{{ a }}{{ x }}",
    "{% if true %}{% set a, b = 1, 2 %}{% endif %}{{ a }}{{ b }}{% set xs = xs[1:] %}{{ xs }}",
    "{% set n = namespace(sum=0) %}{% for x in xs %}{% set n.sum = n.sum + x %}{% endfor %}{{ n.sum }}{{ n.other }}",
    "{% set a %} x{{ 1 }} {% endset %}[{{ a }}]{% set b | trim | replace('y', 'z') %} y {% endset %}[{{ b }}]",
    "{% filter upper %}a{{ s }}{% endfilter %}{% with a = 1, b = 2 %}{{ a + b }}{% endwith %}{{ a }}",
    "{% macro f(a, b=a + 1, c=none) %}{{ [a, b, c] }}{% endmacro %}{{ f(1) }}{{ f(1, c=3) }}{{ f(1, 5) | length }}",
    "{% macro f(n) %}{{ n }}{{ f(n - 1) if n }}{% endmacro %}{{ f(20) }}",
    "{% macro f(a) %}{{ a }}{{ late }}{{ x }}{% endmacro %}{% set late = 1 %}{% for x in xs %}{{ f() }}{% endfor %}",
    "a {% raw %} {{ b }} {% if %} {% endraw %}\n c {%- raw -%} d {%- endraw -%} e",
    "{% generation %}a{% endgeneration %}{# {{ b }} #}{ c } {{ '}}' }} {{ '%}' }}",
    "a\r\n{% if true %}\r\nb\r\n{% endif %}\r\n\r\n",
]

FAULTS = [
    *["{{ missing.a }}", "{{ missing + 1 }}", "{{ missing() }}", "{{ 'a' + 1 }}", "{{ 1 // 0 }}", "{{ 'a' < 1 }}"],
    *["{{ xs.append(1) }}", "{{ 1 | nosuch }}", "{{ 1 is nosuch }}", "{{ missing | tojson }}", "{{ xs[::0] }}"],
    *["{% for x in nothing %}{% endfor %}", "{% set a, b = xs %}", "{% set d.a = 1 %}", "{{ nothing | length }}"],
    *["{% if true %}", "{% endif %}", "{{ 1 +", "{{ 'a }}", "{# a", "{% nosuch %}", "{{ (1 }}", "{% raw %}a", "{{ }}"],
    *["{% break %}", "{{ range(200000) }}", "{{ raise_exception('no') }}", "{{ '\\x4' }}"],
]


def assert_same(probe, jinja, source):
    assert probe("render", source, variables=VARIABLES) == jinja.from_string(source).render(VARIABLES), repr(source)


@pytest.mark.parametrize("line", EXPRESSIONS.strip().splitlines(), ids=lambda line: line[:24])
def test_expressions(probe, jinja, line):
    for expression in line.split(";;"):
        assert_same(probe, jinja, "{{ " + expression + " }}")


@pytest.mark.parametrize("name", TYPE_TESTS)
def test_type_tests(probe, jinja, name):
    values = "[missing, none, true, false, 0, 1.0, '', [], (), {}, namespace()]"
    assert_same(probe, jinja, "{% for value in " + values + " %}{{ value is " + name + " }} {% endfor %}")


@pytest.mark.parametrize("source", STATEMENTS, ids=range(len(STATEMENTS)))
def test_statements(probe, jinja, source):
    assert_same(probe, jinja, source)


def test_whitespace_control_in_seeded_mixtures(probe, jinja):
    generator = random.Random(2)

    def piece():
        opener, closer = generator.choices(["", "", "-", "+"], k=2)
        tags = [
            f"{{%{opener} set a = 1 {closer}%}}",
            f"{{#{opener} a {closer}#}}",
            f"{{{{{opener} 1 {closer.strip('+')}}}}}",
        ]
        return generator.choice([*tags, "x", " ", "\t", "\n", "\n", "\n  "])

    for _ in range(1500):
        assert_same(probe, jinja, "".join(piece() for _ in range(generator.randrange(10))))


@pytest.mark.parametrize("source", FAULTS)
def test_faults_are_refused_by_line(probe, jinja, source):
    with pytest.raises((TemplateError, ArithmeticError, TypeError, ValueError, SyntaxError)):
        jinja.from_string(source).render(VARIABLES)
    with pytest.raises(ValueError, match=r"^line 3: "):
        probe("render", "\n\n" + source, variables=VARIABLES)
