package turn

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"

	"github.com/belay-engine/belay/host"
	"github.com/belay-engine/belay/host/internal/grammar"
)

// start compiles the constraint of a request, for a model without special tokens.
func start(t *testing.T, s *syntax, r Request) grammar.State {
	var convert func([]host.Part) []grammar.Part
	convert = func(parts []host.Part) (converted []grammar.Part) {
		for _, p := range parts {
			converted = append(converted, grammar.Part{
				Text: p.Text + p.Tag, Regex: p.Regex, EBNF: p.Grammar, JSONSchema: p.JSONSchema, Without: p.Without,
				Sequence: convert(p.Sequence), AnyOf: convert(p.AnyOf), Optional: p.Optional, Repeated: p.Repeated,
			})
		}
		return converted
	}
	tools, err := r.callable()
	require.NoError(t, err)
	c, err := s.constrain(t.Context(), r, tools)
	require.NoError(t, err)
	g, err := grammar.NewCompiler(nil, 1<<20).Compile(grammar.Spec{Parts: convert(c.Parts)})
	require.NoError(t, err)
	return g.Start()
}

func allows(state grammar.State, text string) bool {
	state, ok := state.NextBytes([]byte(text))
	return ok && state.Accepting()
}

func requestFor(mode ToolMode, tools ...Tool) Request {
	return Request{Conversation: Conversation{Tools: tools}, ToolChoice: ToolChoice{Mode: mode}}
}

// reasonsIn returns a syntax for a dialect of calls, whose model may think.
func reasonsIn(d dialect) *syntax {
	if d.readReasoning != nil {
		return syntaxOf(d, d, mayThink)
	}
	return syntaxOf(d, think(), mayThink)
}

func TestConstraintsAllowEachDialectsOwnForm(t *testing.T) {
	t.Parallel()
	const onlyRed = `{"properties":{"c":{"enum":["red"]},"coats":{"type":"integer"}},"required":["c"]}`
	strict, loose := Tool{Name: "paint", Parameters: onlyRed, Strict: true}, Tool{Name: "paint", Parameters: onlyRed}
	withFormat := requestFor(Auto, loose)
	withFormat.Params.Constraint = &host.Constraint{Grammar: `root ::= "(" root? ")"`}
	for _, d := range callDialects() {
		r := reasonsIn(d).reasoning
		calls := strings.TrimSpace(familyOf(d).calls)
		replies := []string{calls, r.open + "Hm." + r.close + calls, strings.Replace(calls, "red", "tan", 1), r.answerHeader + "No.", r.answerHeader + "(())"}
		for name, c := range map[string]struct {
			request Request
			want    []bool
		}{
			"forced":        {requestFor(Required, loose), []bool{true, true, false, false, false}},
			"strict":        {requestFor(Auto, strict, Tool{Name: "f"}), []bool{true, true, false, true, true}},
			"with a format": {withFormat, []bool{true, true, true, false, true}},
		} {
			state := start(t, reasonsIn(d), c.request)
			for i, text := range replies {
				assert.Equal(t, c.want[i], allows(state, text), "%s, %s: %q", key(d), name, text)
			}
		}
	}
}

func TestWhateverAForcedCallAllowsParsesToValidArguments(t *testing.T) {
	t.Parallel()
	const schema = `{"type":"object","additionalProperties":false,"required":["s","code","n"],"$defs":{"E":{"enum":["7","b"]}},"properties":{
		"dry":{"type":"boolean"},"s":{"type":"string"},"code":{"type":"string","pattern":"^[<0-9]{2}$"},"n":{"type":"integer","minimum":3,"maximum":5},
		"e":{"anyOf":[{"$ref":"#/$defs/E"},{"type":"null"}]},"list":{"type":"array","maxItems":1,"items":{"$ref":"#/$defs/E"}}}}`
	pieces := []string{"｜", "▁", "\n", "\n</parameter>", "</parameter>", "</arg_value>", "</｜DSML｜parameter>", "<|end|>", `"`, `"`}
	for c := ' '; c <= '~'; c++ {
		pieces = append(pieces, string(c))
	}
	for _, d := range append(callDialects(), bareJSON()) {
		s, rng := syntaxOf(d, dialect{}, doesNotThink), rand.New(rand.NewPCG(15, 2))
		s.tools["paint"] = schema
		first := start(t, s, requestFor(Required, Tool{Name: "paint", Parameters: schema}))
		for range 4 {
			state, text := first, ""
			for !state.Accepting() {
				piece := pieces[rng.IntN(len(pieces))]
				if next, ok := state.NextBytes([]byte(piece)); ok {
					state, text = next, text+piece
				}
			}
			blocks := parse(t, s, text, func() int { return 5 })
			require.True(t, slices.ContainsFunc(blocks, func(b Block) bool { return b.Kind == CallStart }), "%q", text)
			for _, b := range blocks {
				if b.Kind == Text && d.answerHeader != "" {
					continue
				}
				a := gjson.Parse(b.Call.Arguments)
				require.True(t, b.Call.Name == "paint" && !b.Broken && a.Get("s").Type == gjson.String, "%q gives %v", text, blocks)
				assert.Regexp(t, `^[<0-9]{2}$`, a.Get("code").Str, text)
				assert.Contains(t, []any{3.0, 4.0, 5.0}, a.Get("n").Value(), text)
				assert.Contains(t, []any{nil, true, false}, a.Get("dry").Value(), text)
				assert.Contains(t, []any{nil, "7", "b"}, a.Get("e").Value(), text)
				assert.Contains(t, []any{nil, []any{}, []any{"7"}, []any{"b"}}, a.Get("list").Value(), text)
			}
		}
	}
}

func TestASchemaThatTagsCannotHoldIsForcedAsJSONAndRefusedAsStrict(t *testing.T) {
	t.Parallel()
	tool := Tool{Name: "f", Parameters: `{"anyOf":[{"required":["a"]},{"required":["b"]}]}`, Strict: true}
	state := start(t, syntaxOf(glm(), dialect{}, doesNotThink), requestFor(Required, tool))
	assert.True(t, allows(state, `[{"name":"f","arguments":{"b":1}}]`))

	_, err := syntaxOf(glm(), dialect{}, doesNotThink).constrain(t.Context(), requestFor(Auto, tool), []Tool{tool})
	assert.ErrorContains(t, err, `the function "f", which has a schema that the model's form of calls cannot enforce`)
}

func TestPythonArgumentsComeInOrderWithCommasBetween(t *testing.T) {
	t.Parallel()
	const keys = "abcde"
	for _, required := range []string{"", "a", "c", "e", "bd"} {
		names := strings.ReplaceAll(fmt.Sprintf("%q", strings.Split(required, "")), " ", ",")
		tool := Tool{Name: "f", Parameters: `{"properties":{"a":{},"b":{},"c":{},"d":{},"e":{}},"required":` + names + "}"}
		state := start(t, syntaxOf(pythonic(), dialect{}, doesNotThink), requestFor(Required, tool))
		for subset := range 1 << len(keys) {
			var pairs []string
			whole := true
			for i, key := range keys {
				if subset>>i&1 == 1 {
					pairs = append(pairs, string(key)+"=1")
				} else if strings.ContainsRune(required, key) {
					whole = false
				}
			}
			list := strings.Join(pairs, ", ")
			assert.Equal(t, whole, allows(state, "[f("+list+")]"), "%s of %s", list, names)
			assert.False(t, allows(state, "[f(, "+list+")]") || allows(state, "[f("+list+", )]"), list)
		}
	}
}

func TestAFormOfManyArgumentsStaysSmall(t *testing.T) {
	t.Parallel()
	var count func(host.Part) int
	count = func(p host.Part) int {
		n := 1
		for _, part := range slices.Concat(p.Sequence, p.AnyOf) {
			n += count(part)
		}
		return n
	}
	properties := make([]string, 64)
	for i := range properties {
		properties[i] = fmt.Sprintf(`"p%d":{}`, i)
	}
	tool := Tool{Name: "f", Parameters: `{"properties":{` + strings.Join(properties, ",") + "}}", Strict: true}
	for _, d := range callDialects() {
		for _, tools := range []int{60, 1024} {
			form, err := syntaxOf(d, dialect{}, doesNotThink).callForm(slices.Repeat([]Tool{tool}, tools), ToolChoice{Mode: Required})
			require.NoError(t, err)
			assert.Less(t, count(form), 200_000, "%s, %d tools", key(d), tools)
		}
	}
}
