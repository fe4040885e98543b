package chat

import (
	"context"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

type runaway struct{ name, source, want string }

func runaways() []runaway {
	const (
		work, recursion, nesting = "too much work", "recurse without end", "nested more than"

		many   = "{% set many = range(5000) %}"
		long   = "{% set long = 'a' * 50000 %}"
		cycle  = "{% set ns = namespace(x=1) %}{% set ns.x = [ns] %}"
		shared = "{% set ns = namespace(x=1) %}{% for i in range(90) %}{% set ns.x = [ns.x, ns.x] %}{% endfor %}"
	)
	double := func(start, step string) string {
		return "{% set ns = namespace(x=" + start + ") %}{% for i in range(99) %}{% set ns.x = " + step + " %}{% endfor %}"
	}
	return []runaway{
		{"empty loops", many + strings.Repeat("{% for i in many %}", 3) + strings.Repeat("{% endfor %}", 3), work},
		{"filtered loops", many + "{% for i in many %}{% for j in many if false %}{% endfor %}{% endfor %}", work},
		{"endless range", "{{ range(0, 1, 0) }}", "range has more than|" + work},
		{"recursion", "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", recursion},
		{"recursion in a default", "{% macro f(a=f()) %}{% endmacro %}{{ f() }}", recursion},
		{"recursion in a deep expression", "{% macro f() %}{{ " + strings.Repeat("not ", 1000) + "f() }}{% endmacro %}{{ f() }}", recursion + "|" + work},
		{"branching recursion", "{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n }}{% endmacro %}{{ f(60) }}", work},
		{"recursion through a namespace", "{% set ns = namespace() %}{% macro f() %}{{ ns.f() }}{% endmacro %}{% set ns.f = f %}{{ f() }}", recursion},
		{"macros in a loop", "{% for i in range(99999) %}{% macro f() %}" + strings.Repeat("{{ a }}", 5000) + "{% endmacro %}{% endfor %}", work},
		{"long elif chains", many + "{% for i in many %}{% if a %}" + strings.Repeat("{% elif a %}", 5000) + "{% endif %}{% endfor %}", work},
		{"doubled block", "{% set ns = namespace(x='a') %}{% for i in range(99) %}{% set ns.x %}{{ ns.x }}{{ ns.x }}{% endset %}{% endfor %}", work},
		{"unique pairs", "{{ range(99999) | batch(9) | unique | list }}", work},
		{"padded batch", "{{ [1] | batch(9000000000000, 0) }}", work},
		{"mapped filter", long + "{{ [long] | map('replace', 'a', long) | list }}", work},
		{"bound method", long + "{% set f = long.replace %}{{ f('a', long) }}", work},
		{"list that holds itself", "{% set a = [] %}{{ a.append(a) }}", "not a function"},
		{"cycle in a test", cycle + "{{ [ns] is gt([ns]) }}", nesting},
		{"cycle in a loop's memory", cycle + "{% for i in 'ab' %}{{ loop.changed(ns) }}{% endfor %}", nesting},
		{"much output", many + "{% for i in many %}" + strings.Repeat("a", 50000) + "{% endfor %}", work},
		{"repeated string", "{{ 'ab' * 9000000000000000000 }}", work},
		{"repeated list", "{{ [1] * 9000000000000000000 }}", work},
		{"doubled string", double("'a'", "ns.x + ns.x"), work},
		{"concatenated string", double("'a'", "ns.x ~ ns.x"), work},
		{"formatted string", double("'a'", "'{0}{0}'.format(ns.x)"), work},
		{"escaped string", double("'a'", "ns.x | tojson"), work},
		{"doubled list", double("[1]", "ns.x + ns.x"), work},
		{"replace", long + "{{ long.replace('a', long) }}", work},
		{"join", long + "{{ long.join(long) }}", work},
		{"indent", long + "{{ ('a\n' * 5000) | indent(long) }}", work},
		{"JSON margin", "{{ [1] | tojson(indent=9000000000000) }}", work},
		{"search in a search", many + "{{ many | select('in', many) | list }}", work},
		{"namespaces", many + "{% for i in many %}{% for j in many %}{% set n = namespace(a=1) %}{% endfor %}{% endfor %}", work},
		{"printed cycle", cycle + "{{ ns }}", nesting},
		{"cycle as a key", cycle + "{{ {ns: 1} }}", nesting},
		{"cycle in a library filter", cycle + "{{ ns | escape }}", nesting},
		{"compared cycles", cycle + "{% set other = namespace() %}{% set other.x = [other] %}{{ ns == other }}", nesting},
		{"called cycle", cycle + "{{ ns() }}", "not a function"},
		{"printed shared lists", shared + "{{ ns.x | tojson }}", work},
		{"compared shared lists", shared + "{{ ns.x == ns.x }}", work},
	}
}

func TestRunawayTemplateIsStoppedInBoundedMemory(t *testing.T) {
	const budget = 1 << 20
	for _, tc := range runaways() {
		t.Run(tc.name, func(t *testing.T) {
			template := mustParse(t, tc.source)
			template.baseBudget = budget
			var before, after runtime.MemStats
			runtime.ReadMemStats(&before)
			_, err := template.Render(t.Context(), Input{Messages: oneMessage()})
			runtime.ReadMemStats(&after)

			require.Error(t, err)
			assert.Regexp(t, tc.want, err.Error())
			assert.Less(t, after.TotalAlloc-before.TotalAlloc, uint64(32*budget), "all allocation, garbage included")
		})
	}
}

func TestBudgetGrowsWithTheInput(t *testing.T) {
	template := mustParse(t, readTestdata(t, "templates/reasoning.jinja"))
	template.baseBudget = 1 << 14
	content := strings.Repeat("a", 1<<20)
	in := Input{Messages: []Message{{Role: "user", Content: content}}}
	assertRenders(t, template, in, new("<user>\n"+content+"</>\n"))
}

// If each sum copied its operands, this would need a hundred times the budget.
func TestGatheringOutputInAVariableTakesLinearWork(t *testing.T) {
	t.Parallel()
	const count = 16_384
	template := mustParse(t, "{% set ns = namespace(text='', seen=[]) %}{% for m in messages %}"+
		"{% set ns.text = ns.text + ('<' + m.content) + '>' %}{% set ns.seen = ns.seen + [m] %}{% endfor %}{{ ns.text }}{{ ns.seen | length }}")
	content := strings.Repeat("a", 300)
	got, err := template.Render(t.Context(), Input{Messages: slices.Repeat([]Message{{Role: "user", Content: content}}, count)})
	require.NoError(t, err)
	assert.Equal(t, strings.Repeat("<"+content+">", count)+"16384", got)
}

func TestARenderEndsWithItsContext(t *testing.T) {
	t.Parallel()
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	template := mustParse(t, "{{ strftime_now('') }}{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}")
	template.now = func() time.Time { cancel(); return time.Time{} }
	_, err := template.Render(ctx, Input{Messages: oneMessage()})
	assert.ErrorIs(t, err, context.Canceled)
}

// BenchmarkRunaway shows how long the full budget lets a template run.
func BenchmarkRunaway(b *testing.B) {
	for _, tc := range runaways() {
		b.Run(tc.name, func(b *testing.B) {
			template := mustParse(b, tc.source)
			for b.Loop() {
				_, err := template.Render(b.Context(), Input{Messages: oneMessage()})
				require.Error(b, err)
			}
		})
	}
}
