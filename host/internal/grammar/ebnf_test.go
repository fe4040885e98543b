package grammar

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"regexp"
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

type texts = []string

func checkTexts(t *testing.T, g *Grammar, name string, accept, reject texts) {
	t.Helper()
	for _, text := range accept {
		assert.True(t, accepts(g, text), "%s must accept %q", name, text)
	}
	for _, text := range reject {
		assert.False(t, accepts(g, text), "%s must reject %q", name, text)
	}
}

func ebnfExamples() []struct {
	grammar        string
	accept, reject texts
} {
	return []struct {
		grammar        string
		accept, reject texts
	}{
		{"\uFEFF# A query.\r\nroot ::= \"SELECT \" col-1 # the column\r\n  \" FROM t\"\r\ncol-1 ::= \"a\"\r\n  | \"#b\"\r\n",
			texts{"SELECT a FROM t", "SELECT #b FROM t"}, texts{"SELECT a", "SELECT  FROM t"}},
		{`root ::= [a-c\]-]{2,3} [^\x00-\u00e8]? "\U0001F600\n"* .`, texts{"a]x", "--bé😀\n\n", "ab😀"}, texts{"ab", "abèx", "abcabc"}},
		{`root ::= ("ab"){2} ("c" | "d"){1,} "e"{,2} ("f" |)`, texts{"ababc", "ababdceef"}, texts{"abc", "abab", "ababceee"}},
		{`root ::= root "+" root | "(" root ")" | [0-9]+`, texts{"1+(22+3)+4"}, texts{"1+", "(1", "1)", "()"}},
		{"root ::= a \"x\" | \"r\"\na ::= b root \"y\"\nb ::= \"\" | \"b\"", texts{"r", "ryx", "bryxyx", "bbryxyx"}, texts{"br", "bbryx"}},
		{`root ::= "a" root "a" | "b" root "b" | "a" | "b" | ""`, texts{"", "abba", "ababa"}, texts{"ab", "abab"}},
		{"// Lark\nitem: 'a' | /\\d+\\//\n?start: \"[\" [item (\",\" item)*] \"]\" tail\n?tail: [0-9]?\n  | 'it\"s'",
			texts{"[]", "[a,12/]7", `[]it"s`}, texts{"a", "[a,]", "[i]"}},
		{"first: second second\nsecond: \"x\"", texts{"xx"}, texts{"x"}},
	}
}

func TestGrammarsAcceptAndReject(t *testing.T) {
	c, rng := NewCompiler(testTokens(), 1<<20), rand.New(rand.NewPCG(4, 4))
	for _, test := range ebnfExamples() {
		g := compile(t, c, Spec{EBNF: test.grammar})
		checkTexts(t, g, test.grammar, test.accept, test.reject)
		walk(t, g, rng, 20, true)
	}
}

// derive returns, by rule, all the texts of up to limit letters. A digit in an option is a rule.
func derive(rules [][]string, limit int) []map[string]bool {
	derived := make([]map[string]bool, len(rules))
	for i := range derived {
		derived[i] = map[string]bool{}
	}
	for grown := true; grown; {
		grown = false
		for i, options := range rules {
			for _, option := range options {
				prefixes := map[string]bool{"": true}
				for _, symbol := range option {
					suffixes, longer := map[string]bool{string(symbol): true}, map[string]bool{}
					if symbol <= '9' {
						suffixes = derived[symbol-'0']
					}
					for prefix := range prefixes {
						for suffix := range suffixes {
							if len(prefix)+len(suffix) <= limit {
								longer[prefix+suffix] = true
							}
						}
					}
					prefixes = longer
				}
				for text := range prefixes {
					grown = grown || !derived[i][text]
					derived[i][text] = true
				}
			}
		}
	}
	return derived
}

// Random rules have left, right, hidden and mutual recursion, cycles and ambiguity.
func TestRandomGrammarsMatchWhatTheyDerive(t *testing.T) {
	const limit = 5
	all := texts{""}
	var tokens [][]byte
	for i := 0; len(all[i]) < limit; i++ {
		all = append(all, all[i]+"a", all[i]+"b")
	}
	for _, text := range all[1:15] {
		tokens = append(tokens, []byte(text))
	}
	c, rng := NewCompiler(tokens, 1<<20), rand.New(rand.NewPCG(5, 5))
	spell := strings.NewReplacer("a", `"a" `, "b", `"b" `, "0", "root ", "1", "r1 ", "2", "r2 ", "3", "r3 ")
	compiled := 0
	for range 400 {
		rules, text := make([][]string, 4), ""
		for i := range rules {
			for range 2 + rng.IntN(2) {
				option := make([]byte, rng.IntN(4))
				for j := range option {
					option[j] = "aabb0123"[rng.IntN(8)]
				}
				rules[i] = append(rules[i], string(option))
			}
			text += spell.Replace(fmt.Sprintf("%d::= %s\n", i, strings.Join(rules[i], "| ")))
		}
		g, err := c.Compile(Spec{EBNF: text})
		if err != nil {
			require.Regexp(t, "recurses without end|only the empty text", err.Error())
			continue
		}
		compiled++
		want := derive(rules, limit)[0]
		for _, candidate := range all {
			require.Equal(t, want[candidate], accepts(g, candidate), "%s on %q", text, candidate)
		}
		walk(t, g, rng, 4, true)
		walk(t, g, rng, 4, true)
	}
	assert.Greater(t, compiled, 250)
}

func TestOnlyNestingGrowsAParse(t *testing.T) {
	for _, grammar := range []string{
		`root ::= "a" root | ""`,
		`root ::= root "a" | ""`,
		"root ::= more?\nmore ::= letter root\nletter ::= [a-z]",
		"root ::= word*\nword ::= \"a\" (tail \"c\")?\ntail ::= \"b\"",
		"root ::= word+\nword ::= [a-z]+ \" \"?",
	} {
		s := compile(t, NewCompiler(nil, 0), Spec{EBNF: grammar}).Start()
		short, _ := s.NextBytes([]byte("aaaa"))
		long, ok := s.NextBytes([]byte(strings.Repeat("a", 1000)))
		require.True(t, ok && long.Accepting(), grammar)
		assert.Equal(t, short.Bytes(), long.Bytes(), grammar)
	}
}

func TestAmbiguousGrammarsSpendTheMeter(t *testing.T) {
	tokens := testTokens()
	s := compile(t, NewCompiler(tokens, 0), Spec{EBNF: `root ::= root root "b"? | "a"`}).Start()
	s, ok := s.NextBytes([]byte(strings.Repeat("a", 100)))
	require.True(t, ok)
	_, err := s.Mask(make([]uint32, (len(tokens)+31)/32), &Meter{Left: 100_000})
	require.ErrorIs(t, err, ErrWorkLimit)
	assert.Greater(t, s.Bytes(), 100*100/2*24)
}

func TestBadGrammarsAreRefusedWithTheirLine(t *testing.T) {
	for grammar, want := range map[string]string{
		" # nothing":                              "it has no rules",
		`main ::= "a"`:                            `no rule named "root"`,
		"yes or no":                               "line 1: expected a rule",
		"root ::= a\n\na ::= b":                   `line 3: rule "b" is not defined`,
		"root ::= \"a\"\nroot ::= \"b\"":          `line 2: rule "root" is already defined on line 1`,
		"root ::= a\na ::= \"x\nb ::= \"y\"":      "line 2: a string is not closed",
		"root ::= a\na ::= (\"x\"\nb ::= \"y\"":   `line 2: a group lacks its closing ")"`,
		"root ::= \"a\" a\na ::= \"(\" a \")\"":   `line 2: rule "a" recurses without end`,
		"\nroot ::= [z-a]":                        "line 2: the range from 'z' to 'a'",
		`root ::= [\d]`:                           "line 1: the escape of 'd' is unknown",
		`root ::= "\ud83d"`:                       "half of a surrogate pair",
		`root ::= [^\x00-\U0010FFFF]+`:            "line 1: a class or regex matches no text",
		`root ::= "a"{3,2}`:                       "line 1: a repeat must be",
		`root ::= "a" (="b")`:                     "lookahead",
		`root ::= <think>`:                        "angle brackets",
		`root ::= "" | [a]{0}`:                    "only the empty text",
		"start: WS\n%import common.WS":            "line 2: Lark's directive %import",
		"start: a\na: /(/":                        "line 2: missing closing )",
		`root ::= ("a"{1000}){1000}`:              "line 1: with repeats expanded, it passes the limit of 100000",
		`root ::= ((""){1000000}){1000000}`:       "limit of 8000000 steps",
		"root ::= " + strings.Repeat("(", 200):    "limit of 128 levels",
		"root ::= ." + strings.Repeat("?", 200):   "limit of 128 levels",
		"root ::= " + strings.Repeat(".", 300000): "limit of 262144",
	} {
		_, err := NewCompiler(nil, 0).Compile(Spec{EBNF: grammar})
		assert.ErrorContains(t, err, want, "%.80s", grammar)
	}
}

func FuzzEBNF(f *testing.F) {
	for i, test := range ebnfExamples() {
		f.Add(test.grammar, uint64(i))
	}
	c := NewCompiler(testTokens(), 1<<20)
	placed := regexp.MustCompile(`^grammar: (line \d+: |it has no rule|the constraint allows only|its first character|\d+ bytes pass).*$`)
	f.Fuzz(func(t *testing.T, grammar string, seed uint64) {
		g, err := c.CompileQuickly(Spec{EBNF: grammar + "\n"})
		if err == nil {
			text, finished := walk(t, g, rand.New(rand.NewPCG(seed, 0)), 4, true)
			require.True(t, !finished || utf8.Valid(text))
		} else if !errors.Is(err, ErrWorkLimit) {
			require.Regexp(t, placed, err.Error())
		}
	})
}

func TestPartsCompose(t *testing.T) {
	c, rng := NewCompiler(testTokens(), 1<<20), rand.New(rand.NewPCG(6, 6))
	free := Part{Without: texts{"<f"}}
	call := Part{Sequence: []Part{
		{Text: "<f="}, {AnyOf: []Part{{Text: "a"}, {Regex: `b\d`}}}, {Text: ">"}, {Until: "]]"},
		{Optional: true, Sequence: []Part{{Text: "n="}, {JSONSchema: []byte(`{"type":["integer","array"],"maximum":20}`)}, {Text: ","}}},
		{Text: "</f>"},
	}}
	g := compile(t, c, Spec{Parts: []Part{free, {Optional: true, Repeated: true, Sequence: []Part{call, free}}}})
	checkTexts(t, g, "the parts",
		texts{"", "a < b", "é<f=a>]]</f>", "<f=b1>x]y<f]]n=12,</f> and <f=a>]]n=[1, {}],</f>."},
		texts{"<f", "<f=c>]]</f>", "<f=a>]]]</f>", "<f=a>]]n=21,</f>", "<f=a>]]n= 1,</f>"})
	g = compile(t, c, Spec{Parts: []Part{call}})
	for range 5 {
		walk(t, g, rng, 60, true)
	}
}

func TestOnlyAPartAllowsASpecialToken(t *testing.T) {
	tokens := testTokens()
	special := int32(len(tokens) - 1)
	g := compile(t, NewCompiler(tokens, 1<<20), Spec{Parts: []Part{{Token: &special}, {Regex: "a?"}, {Token: &special}}})
	s := g.Start()
	for _, step := range []struct{ allowed, barred int32 }{{special, 'a'}, {'a', special - 1}, {special, 'a'}} {
		_, ok := s.Next(step.barred)
		require.False(t, ok || s.Accepting())
		s, ok = s.Next(step.allowed)
		require.True(t, ok)
	}
	assert.True(t, s.Accepting())
	_, finished := walk(t, g, rand.New(rand.NewPCG(7, 7)), 4, true)
	assert.True(t, finished)
}
