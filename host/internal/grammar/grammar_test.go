package grammar

import (
	"math"
	"math/rand/v2"
	"regexp"
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// testTokens has every byte at its own id, then tokens that cross the joints of JSON and split
// characters, a duplicate, and two that are never allowed.
func testTokens() [][]byte {
	var tokens [][]byte
	for b := range 256 {
		tokens = append(tokens, []byte{byte(b)})
	}
	for _, text := range []string{
		`{"`, `":`, `": `, `":"`, `": "`, `",`, `", "`, `"}`, `"]`, `"}]}`, `"},{"`, `}}`, `]]`, `]]]`, `[[`, `[]`, `{}`,
		`},`, `],[`, `1,`, `0}`, `1]]`, `,1,1,`, `12`, `00`, `.5`, `-1`, `e+`, `true`, `false`, `null`, `null,`, `ll}`,
		` {`, ` "`, `  `, "\n  ", ",\n", "\n}", `""`, `"a"`, `a"`, `abc",`, `ab`, `ab`, `abab`, `name`, `id":`, `\"`, `\n`,
		`\u00`, `\ud83d`, `\ude00"`, "é", "é\"", "日本", "\xe6\x97", "\xa5\xe6", "\xf0\x9f", "\x98\x80", "\xed\xa0", "",
	} {
		tokens = append(tokens, []byte(text))
	}
	return append(tokens, nil)
}

func compile(t testing.TB, c *Compiler, spec Spec) *Grammar {
	t.Helper()
	g, err := c.Compile(spec)
	require.NoError(t, err, "%s%s", spec.JSONSchema, spec.Regex)
	return g
}

// fill computes a mask with no limit on the work.
func fill(t testing.TB, s State, mask []uint32) bool {
	some, err := s.Mask(mask, &Meter{Left: math.MaxInt64})
	if err != nil {
		t.Error(err)
	}
	return some
}

func accepts(g *Grammar, text string) bool {
	s, ok := g.Start().NextBytes([]byte(text))
	return ok && s.Accepting()
}

// walk picks tokens at random under the masks, and fails at a dead end. With check set, it
// compares each mask with trying every token.
func walk(t testing.TB, g *Grammar, rng *rand.Rand, maxTokens int, check bool) (text []byte, finished bool) {
	t.Helper()
	tokens := g.compiler.tokens
	mask := make([]uint32, (len(tokens)+31)/32)
	var allowed []int32
	s := g.Start()
	for range maxTokens {
		some := fill(t, s, mask)
		allowed = allowed[:0]
		for id := range int32(len(tokens)) {
			set := mask[id/32]>>(id%32)&1 == 1
			if set {
				allowed = append(allowed, id)
			}
			if check {
				if _, ok := s.Next(id); ok != set {
					t.Fatalf("after %q, the mask has %v for %q", text, set, tokens[id])
				}
			}
		}
		if some != (len(allowed) > 0) || !some && !s.Accepting() {
			t.Fatalf("after %q, Mask reports %v with %d tokens", text, some, len(allowed))
		}
		if s.Accepting() && (!some || rng.IntN(4) == 0) {
			return text, true
		}
		id := allowed[rng.IntN(len(allowed))]
		next, ok := s.Next(id)
		if !ok {
			t.Fatalf("after %q, the mask has %q but Next refuses it", text, tokens[id])
		}
		s, text = next, append(text, tokens[id]...)
	}
	return text, false
}

func TestRegexAgreesWithGoRegexp(t *testing.T) {
	c := NewCompiler(testTokens(), 1<<20)
	rng := rand.New(rand.NewPCG(1, 1))
	texts := []string{""}
	for i := 0; utf8.RuneCountInString(texts[i]) < 3; i++ {
		for _, r := range "abK1 \né日😀" {
			texts = append(texts, texts[i]+string(r))
		}
	}
	for _, expr := range []string{
		`a`, `a*`, `(ab|a)*b?`, `[^a]{2}`, `.{1,3}`, `(?s).+`, `\d+(\.\d{1,2})?`, `(?i)ké`, `\pL{2}\PL?`, `[é-日]+😀?`,
		`^a$|b`, `a$b|1`, `(?m)a$\n^b?`, `.\b.\B.?`, `\b\w*\b ?`, `(a*)*b`, `(|a)+`, `a+?b??`, `[\x{D7FF}-\x{E000}]`,
		`[\x{7F}-\x{80}\x{7FF}-\x{800}\x{FFFF}-\x{10000}\x{10FFFF}]{3}`, `(a|b)*a(a|b){2}`, `a[^\x00-\x{10FFFF}]|b`,
	} {
		g, oracle := compile(t, c, Spec{Regex: expr}), regexp.MustCompile(`\A(?:`+expr+`)\z`)
		for _, text := range texts {
			if want := oracle.MatchString(text); accepts(g, text) != want {
				t.Fatalf("%s on %q: want %v", expr, text, want)
			}
		}
		for i := range 20 {
			text, finished := walk(t, g, rng, 200, i < 2)
			require.True(t, finished && utf8.Valid(text) && oracle.Match(text), "%s gave %q", expr, text)
		}
	}
}

func TestOnlyValidUTF8IsAllowed(t *testing.T) {
	g := compile(t, NewCompiler(testTokens(), 0), Spec{Regex: `(?s).*`})
	for lead := 0x80; lead <= 0xFF; lead++ {
		for _, second := range []byte{0x7F, 0x80, 0x8F, 0x90, 0x9F, 0xA0, 0xBF, 0xC0} {
			for _, rest := range []string{"", "\x80", "\xbf\xbf", "\x80a"} {
				text := string([]byte{byte(lead), second}) + rest
				require.Equal(t, utf8.ValidString(text), accepts(g, text), "%q", text)
			}
		}
	}
}

func TestChoicesAreLiteral(t *testing.T) {
	choices := []string{"a", "ab", "ab", "a.*", "日本", ""}
	g := compile(t, NewCompiler(testTokens(), 1<<20), Spec{Choices: choices})
	rng := rand.New(rand.NewPCG(2, 2))
	seen := map[string]bool{}
	for i := range 200 {
		text, _ := walk(t, g, rng, 10, i < 10)
		require.Contains(t, choices, string(text))
		seen[string(text)] = true
	}
	assert.Len(t, seen, 5)
}

func TestTokensOutsideTheVocabularyAreRefused(t *testing.T) {
	tokens := testTokens()
	s := compile(t, NewCompiler(tokens, 0), Spec{Regex: `.*`}).Start()
	for _, id := range []int{-1, len(tokens) - 2, len(tokens) - 1, len(tokens)} {
		_, ok := s.Next(int32(id))
		assert.False(t, ok, id)
	}
}

func TestBadSpecsAreRefused(t *testing.T) {
	for want, spec := range map[string]Spec{
		"not 0":                       {},
		"not 2":                       {Regex: "a", Choices: []string{"a"}},
		"regex: missing closing )":    {Regex: "(a\n"},
		"unsupported Perl syntax":     {Regex: "(?=a)"},
		"matches no text":             {Regex: `a^b`},
		"only the empty text":         {Regex: `^(a^b)?$`},
		"nothing to generate":         {Choices: []string{""}},
		"limit of 16384":              {Regex: strings.Repeat("a", 20000)},
		"limit of 50000 instructions": {Regex: strings.Repeat("a{1000}", 60)},
		"passes the limit of":         {Regex: `[ab]*a[ab]{200}`},
		"limit of 8000000 steps":      {Regex: "(?i)" + strings.Repeat(`[B-\x{1E942}]`, 1000)},
		"choice 1 is not valid UTF-8": {Choices: []string{"a", "\xff"}},
		"limit of 262144 bytes":       {Choices: []string{strings.Repeat("a", 300_000)}},
	} {
		_, err := NewCompiler(nil, 0).Compile(spec)
		require.ErrorContains(t, err, want)
		assert.NotContains(t, err.Error(), "\n")
	}
}

// With this many alternatives open, a walker's table fills up early.
func TestMasksAreExactBeyondTheWalkersTable(t *testing.T) {
	tokens := testTokens()
	for i := range 20 * 20 * 20 {
		tokens = append(tokens, []byte{'a' + byte(i/400), 'a' + byte(i/20%20), 'a' + byte(i%20), "a\"b,"[i%4]})
	}
	var branches []string
	for c := 'a'; c < 'a'+20; c++ {
		branches = append(branches, `{"type":"string","pattern":"`+string(c)+`.{3}$"}`)
	}
	g := compile(t, NewCompiler(tokens, 1<<20), Spec{JSONSchema: []byte(`{"type":"array","minItems":1,"items":{"anyOf":[` + strings.Join(branches, ",") + `]}}`)})
	s, ok := g.Start().NextBytes([]byte(`["abcd`))
	require.True(t, ok)
	mask := make([]uint32, (len(tokens)+31)/32)
	fill(t, s, mask)
	for id := range int32(len(tokens)) {
		_, allowed := s.Next(id)
		require.Equal(t, allowed, mask[id/32]>>(id%32)&1 == 1, "%q", tokens[id])
	}
}

func TestOnlyASlowGrammarCannotBeCompiledQuickly(t *testing.T) {
	c, slow := NewCompiler(testTokens(), 64<<20), Spec{Regex: `[ab]*a[ab]{13}`}
	_, err := c.CompileQuickly(slow)
	assert.ErrorIs(t, err, ErrWorkLimit)
	compiled := compile(t, c, slow)
	cached, err := c.CompileQuickly(slow)
	require.NoError(t, err)
	assert.Same(t, compiled, cached)
	_, err = c.CompileQuickly(Spec{Regex: `(`})
	assert.ErrorContains(t, err, "missing closing")
}
