package grammar

import (
	"fmt"
	"math/big"
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/internal/testing/schematest"
)

func compileSchema(t testing.TB, c *Compiler, schema string) *Grammar {
	t.Helper()
	return compile(t, c, Spec{JSONSchema: []byte(schema)})
}

func TestRandomWalksValidate(t *testing.T) {
	c := NewCompiler(testTokens(), 64<<20)
	rng := rand.New(rand.NewPCG(3, 3))
	const schemas, walks = 200, 3
	finished := 0
	for i, schema := range schematest.Schemas(schemas) {
		g := compile(t, c, Spec{JSONSchema: schema})
		validate, err := schematest.Validator(schema)
		require.NoError(t, err, "%s", schema)
		for w := range walks {
			// The last walk checks masks that the earlier ones have mostly cached.
			if text, ok := walk(t, g, rng, 300, w == walks-1 && i%8 == 0); ok {
				require.NoError(t, validate(text), "%s gave %s", schema, text)
				finished++
			}
		}
	}
	assert.Greater(t, finished, schemas*walks*9/10)
}

func TestSchemasAcceptAndReject(t *testing.T) {
	c := NewCompiler(nil, 0)
	for _, test := range []struct {
		schema         string
		accept, reject texts
	}{
		{`{"type":"object"}`,
			texts{`{}`, ` {"a": 1, "b": [true, null]}`, "\n\n{\n  \"a\": [\n\t\t-1.5e-3\n  ]\n}", `{ "a":{} }`},
			texts{`{} `, `     {}`, `{  }`, "{\n\n}", "{\n" + strings.Repeat(" ", 65) + "}", `{"a" :1}`, `{"a":1 ,"b":2}`, `{"a":1,}`, `[]`}},
		{`{"type":"number"}`, texts{`0`, `-0.0`, `1E+10`}, texts{`01`, `1.`, `.5`, `+1`, `1e100`, strings.Repeat("1", 20)}},
		{`{"type":"number","exclusiveMaximum":1}`, texts{`0.99999999999999`}, texts{`0.99999999999999999`, `1.0`}},
		{`{"type":"integer","minimum":1e30}`, texts{"1" + strings.Repeat("0", 30)}, texts{strings.Repeat("9", 30)}},
		{`{"minimum":1,"exclusiveMinimum":true}`, texts{`2`, `"a"`}, texts{`1`}},
		{`{"allOf":[{"multipleOf":4},{"multipleOf":6}]}`, texts{`0`, `-12`, `24`}, texts{`4`, `6`, `18`}},
		{`{"type":"string","minLength":2,"maxLength":2}`,
			texts{`"日😀"`, `"\ud83d\uDE00\u00e9"`, `"\/\n"`},
			texts{`"😀"`, `"\ud83d\ude00"`, `"abc"`, `"\ud83dab"`, `"\ude00a"`, "\"a\n\"", `"a\x"`}},
		{`{"type":"string","minLength":1000,"maxLength":1000000000}`,
			texts{`"` + strings.Repeat("a", 1000) + `"`}, texts{`"` + strings.Repeat("a", 999) + `"`}},
		{`{"pattern":"b\\s\\u00e9."}`, texts{"\"ab\u00a0éxy\"", `"b\u000bé\""`}, texts{`"b é"`, `"b é\r"`, `"bxéx"`}},
		{`{"pattern":"^[\\S][^][[\\b]\\cJ\\ud83d\\ude00\\u{41}$"}`, texts{`"a\n[\n😀A"`, `"aa\b\n😀A"`}, texts{"\"\u3000a[\\n😀A\""}},
		{`{"pattern":"^(?=.*\\d)(?!.*x)\\w+$"}`, texts{`"a1"`}, texts{`"ab"`, `"x1"`, `"1-"`}},
		{`{"format":"date"}`, texts{`"2000-02-29"`, `"2024-02-29"`}, texts{`"1900-02-29"`, `"2023-02-29"`, `"2024-04-31"`}},
		{`{"format":"ipv6"}`, texts{`"::"`, `"1::"`, `"1:2:3:4:5:6:7::"`, `"::ffff:1.2.3.4"`}, texts{`"1::2::3"`, `"1:2:3:4:5:6:7::8"`}},
		{`{"format":"email"}`, texts{`"a.b+c@d-e.org"`}, texts{`"a..b@c.de"`, `"` + strings.Repeat("a", 65) + `@b.cd"`}},
		{`{"format":"uri"}`, texts{`"https://u@a.b:80/c%20d?e=f#g"`, `"urn:a:b"`, `"http://[::1]/"`}, texts{`"/a"`, `"a:b c"`, `"a:%2"`}},
		{`{"properties":{"a":{},"b":{},"c":{}},"required":["b"]}`,
			texts{`{"b":1}`, `{"a":1,"b":2,"c":3}`}, texts{`{}`, `{"b":1,"a":2}`, `{"b":1,"b":1}`, `{"b":1,"d":1}`}},
		{`{"properties":{"a":{"type":"null"},"\n":false},"additionalProperties":{"type":"integer"}}`,
			texts{`{"a":null,"ab":1,"":2}`, `{"\t":1}`}, texts{`{"a":1}`, `{"\u0061":1}`, `{"\u000a":1}`, `{"\n":1}`, `{"b":1,"a":1}`}},
		{`{"anyOf":[{"items":{"type":"integer"},"maxItems":2},{"items":{"type":"null"}}]}`,
			texts{`[1,2]`, `[null,null,null]`}, texts{`[1,null]`, `[1,2,3]`}},
		{`{"enum":[{"a":[1.0]},2.50,"x"],"type":["object","number"]}`, texts{`{"a": [1]}`, `2.5`}, texts{`"x"`, `{"a":[]}`, `{}`}},
		{`{"$defs":{"a/b":{"type":"integer"}},"$ref":"#/$defs/a~1b","maximum":3}`, texts{`3`}, texts{`4`, `null`}},
	} {
		checkTexts(t, compileSchema(t, c, test.schema), test.schema, test.accept, test.reject)
	}
}

func TestWhatCannotBeCompletedIsRefusedAtOnce(t *testing.T) {
	for schema, prefix := range map[string]string{
		`{"pattern":"^(a|bbbb)$","maxLength":3}`:                                  `"b`,
		`{"pattern":"^(a|b(bb)*|cc)$","minLength":2,"maxLength":2}`:               `"b`,
		`{"minimum":20,"maximum":29}`:                                             `3`,
		`{"uniqueItems":true,"items":{"enum":["ab","c"]}}`:                        `["ab","a`,
		`{"uniqueItems":true,"items":{"type":"boolean"}}`:                         `[true,false,`,
		`{"uniqueItems":true,"items":{"type":"integer","minimum":1,"maximum":9}}`: `[1,2,1`,
		`{"minimum":0}`:                `-`,
		`{"prefixItems":[true,false]}`: `[1,`,
		`{"minItems":2}`:               `[1 `,
		`{"maxLength":0}`:              `"\`,
		`{"pattern":"^é$"}`:            "\"\xc4",
		`{"properties":{"a":{},"b":{}},"required":["b"],"maxProperties":1}`:         `{"a`,
		`{"properties":{"a":{},"b":{}},"minProperties":2}`:                          `{"b`,
		`{"properties":{"a":{"type":"array","minItems":1,"items":false},"b":true}}`: `{"a`,
	} {
		s, ok := compileSchema(t, NewCompiler(nil, 0), schema).Start().NextBytes([]byte(prefix[:len(prefix)-1]))
		require.True(t, ok, schema)
		_, ok = s.NextBytes([]byte(prefix[len(prefix)-1:]))
		assert.False(t, ok, schema)
	}
}

func TestNumberBoundsAgreeWithArithmetic(t *testing.T) {
	numbers := strings.Fields("-100 -10.5 -10 -9.99 -1 -0.05 0 0.049 0.05 0.5 1 1.001 9 10 10.5 10.51 99 100 1000")
	compare := func(a, b string) int {
		x, _ := new(big.Rat).SetString(a)
		y, _ := new(big.Rat).SetString(b)
		return x.Cmp(y)
	}
	for i, low := range numbers[:len(numbers)-3] {
		high := numbers[min(i+1+i%5, len(numbers)-1)]
		for gap, keywords := range []string{`"minimum":%s,"maximum":%s`, `"exclusiveMinimum":%s,"exclusiveMaximum":%s`} {
			g := compileSchema(t, NewCompiler(nil, 0), fmt.Sprintf("{"+keywords+"}", low, high))
			for _, n := range append(numbers, "0.0", "1.00", "-10.50") {
				require.Equal(t, compare(n, low) >= gap && compare(high, n) >= gap, accepts(g, n), "%s in %s..%s", n, low, high)
			}
		}
	}
}

// chain returns a schema of n definitions, each made from a format and the index of the next.
func chain(n int, format string) string {
	var defs strings.Builder
	for i := range n {
		fmt.Fprintf(&defs, `"%d":%s,`, i, strings.ReplaceAll(format, "NEXT", fmt.Sprintf(`{"$ref":"#/$defs/%d"}`, i+1)))
	}
	return fmt.Sprintf(`{"$ref":"#/$defs/0","$defs":{%s"%d":{"type":"null"}}}`, &defs, n)
}

func TestBadSchemasAreRefusedByName(t *testing.T) {
	for _, test := range [][2]string{
		{`{"properties":{"a\n":{"contains":{}}}}`, `"contains" at #/properties/a%0A is not supported`},
		{`{"type":"array","uniqueItems":true,"minItems":3,"items":{"type":"boolean"}}`, `"uniqueItems" at # needs 3 distinct items, and only 2`},
		{`{"uniqueItems":true,"minItems":2,"items":{"type":"number","minimum":1,"maximum":1}}`, `needs 2 distinct items, and only 1`},
		{`{"patternProperties":{"(":{}}}`, `"patternProperties" at # cannot be enforced`},
		{`{"const":7,"not":{"multipleOf":2}}`, `no value is sure to satisfy it`},
		{`{"pattern":"a(?=b)"}`, `"pattern" at # cannot be enforced`},
		{`{"pattern":"^(?=b)a|c"}`, `"pattern" at # cannot be enforced`},
		{`{"pattern":"(a)\\1"}`, `\1 is not supported`},
		{`{"type":"object","oneOf":[{"properties":{"a":{}}},{"properties":{"b":{}}}]}`, `"oneOf" at # leaves no value`},
		{`{"minProperties":2}`, `"minProperties" at #`},
		{`{"multipleOf":1001}`, `"multipleOf" at #`},
		{`{"$ref":"other.json"}`, `"$ref" at # is "other.json"`},
		{`{"$ref":"#/a"}`, `does not exist`},
		{`{"anyOf":[{"$ref":"#"}]}`, `refers to itself`},
		{`{"type":"str"}`, `"type" at # must name`},
		{`{"minLength":-1}`, `"minLength" at # must be a whole number`},
		{`{"maximum":1e999999999}`, `limit of 400 digits`},
		{`{"type":"null","type":"null"}`, `appears twice`},
		{`3`, `the root must be a schema`},
		{`{} {}`, `not valid JSON`},
		{`false`, `no value satisfies`},
		{`{"type":"integer","minimum":0.1,"maximum":0.9}`, `no value satisfies`},
		{`{"type":"string","format":"uuid","maxLength":35}`, `no value satisfies`},
		{`{"type":"object","properties":{"a":{"$ref":"#"}},"required":["a"]}`, `no value satisfies`},
		{`{"type":"object","required":["a"],"additionalProperties":false}`, `required property "a" at # can have no value`},
		{`{"title":"` + strings.Repeat("a", 1<<18) + `"}`, `limit of 262144`},
		{strings.Repeat(`{"items":`, 200) + `{}` + strings.Repeat(`}`, 200), `limit of 128 levels`},
		{chain(200, `NEXT`), `limit of 128 nested references`},
		{chain(30, `{"allOf":[NEXT],"anyOf":[{"minimum":1},{"maximum":2}]}`), `limit of 1024 alternatives`},
		{`{"pattern":"a","minLength":1000000000}`, `"minLength" of 1000000000`},
	} {
		_, err := NewCompiler(nil, 0).Compile(Spec{JSONSchema: []byte(test[0])})
		if assert.ErrorContains(t, err, test[1], "%.200s", test[0]) {
			assert.NotContains(t, err.Error(), "\n")
		}
	}
}

func TestAmbiguityDoesNotMultiply(t *testing.T) {
	const depth = 60
	schema := chain(depth, `{"type":"array","anyOf":[{"items":NEXT,"maxItems":2},{"items":NEXT,"minItems":1}]}`)
	s, ok := compileSchema(t, NewCompiler(nil, 0), schema).Start().NextBytes([]byte(strings.Repeat("[", depth)))
	require.True(t, ok)
	for f := s.top; f != nil; f = f.parent {
		assert.LessOrEqual(t, len(f.items), 2)
	}
	s, ok = s.NextBytes([]byte("null" + strings.Repeat("]", depth)))
	assert.True(t, ok && s.Accepting())
}

func FuzzSchema(f *testing.F) {
	for i, schema := range schematest.Schemas(30) {
		f.Add(schema, uint64(i))
	}
	c := NewCompiler(testTokens(), 1<<20)
	f.Fuzz(func(t *testing.T, schema []byte, seed uint64) {
		g, err := c.Compile(Spec{JSONSchema: schema})
		if err != nil {
			require.NotContains(t, err.Error(), "\n")
			return
		}
		text, finished := walk(t, g, rand.New(rand.NewPCG(seed, 0)), 60, true)
		// The validator also refuses malformed annotations, which compiling ignores.
		if validate, err := schematest.Validator(schema); finished && err == nil {
			require.NoError(t, validate(text), "%s gave %s", schema, text)
		}
	})
}
