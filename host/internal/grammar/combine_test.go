package grammar

import (
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/internal/testing/schematest"
)

func TestPatternsExclusionsAndSets(t *testing.T) {
	c, rng := NewCompiler(testTokens(), 8<<20), rand.New(rand.NewPCG(8, 8))
	for _, test := range []struct {
		schema         string
		accept, reject texts
	}{
		{`{"properties":{"ab":{"maximum":5}},"patternProperties":{"^a":{"type":"integer"},"b$":{"minimum":2}}}`,
			texts{`{"ab":5,"a":0,"b":"x","axb":2}`, `{}`}, texts{`{"ab":1}`, `{"ab":6}`, `{"axb":1}`, `{"a":"x"}`, `{"c":1}`}},
		{`{"patternProperties":{"^x-":{"type":"string"},"^_":false},"additionalProperties":{"type":"null"},"propertyNames":{"maxLength":3}}`,
			texts{`{"x":null,"x-a":""}`}, texts{`{"x-a":null}`, `{"_":null}`, `{"x":""}`, `{"x-ab":""}`}},
		{`{"type":"string","format":"color"}`, texts{`"any text"`}, texts{`1`}},
		{`{"type":"string","format":"uri-reference"}`, texts{`"../a?b#c"`, `"#/a"`, `""`, `"https://a.b/c"`}, texts{`"a b"`, `"1:a"`}},
		{`{"type":"string","format":"uri-template"}`, texts{`"https://a.b/{id}?q={+q,n}"`, `"/a/{b}"`}, texts{`"{a"`}},
		{`{"type":"string","format":"regex"}`, texts{`"^(ab|[0-9]{2,4})+\\.x$"`}, texts{`"(a"`, `"*"`, `"a{3,2}"`}},
		{`{"type":"string","format":"semver"}`, texts{`"1.20.0-rc.1+a"`}, texts{`"1.2"`, `"01.2.3"`}},
		{`{"type":"string","format":"json-pointer"}`, texts{`""`, `"/a~1b/0"`}, texts{`"a"`, `"/~2"`}},
		{`{"not":{"enum":[1,0.5,"a",null,true]}}`, texts{`2`, `1.01`, `"ab"`, `false`, `[]`}, texts{`1`, `1.00`, `0.50`, `1e0`, `"a"`, `"\u0061"`, `null`, `true`}},
		{`{"type":"string","not":{"pattern":"^a","maxLength":3}}`, texts{`"b"`, `"abcd"`}, texts{`"abc"`}},
		{`{"oneOf":[{"type":"integer"},{"type":"number","minimum":3}]}`, texts{`2`, `3.5`}, texts{`3`, `4.0`, `2.5`}},
		{`{"type":"object","properties":{"r":{},"w":{},"h":{}},"oneOf":[{"required":["r"]},{"required":["w","h"]}]}`,
			texts{`{"r":1}`, `{"w":1,"h":1}`, `{"r":1,"w":1}`}, texts{`{}`, `{"w":1}`, `{"r":1,"w":1,"h":1}`}},
		{`{"type":"array","oneOf":[{"items":{"type":"string"}},{"items":{"type":"null"}}]}`, texts{`["a","b"]`, `[null]`}, texts{`[]`}},
		{`{"properties":{"k":{"enum":["a","b"]},"v":{}},"if":{"properties":{"k":{"const":"a"}}},"then":{"required":["v"]},"else":{"properties":{"v":{"type":"null"}}}}`,
			texts{`{"k":"a","v":1}`, `{"v":1}`, `{"k":"b"}`, `{"k":"b","v":null}`}, texts{`{"k":"a"}`, `{}`, `{"k":"b","v":1}`}},
		{`{"properties":{"a":{},"b":{}},"allOf":[{"if":{"properties":{"b":{"const":1}}},"then":{"required":["a"]}}]}`,
			texts{`{"a":1,"b":1}`, `{"b":2}`}, texts{`{"b":1}`}},
		{`{"properties":{"a":{},"b":{},"c":{}},"dependentRequired":{"b":["a"]},"dependentSchemas":{"c":{"maxProperties":1}}}`,
			texts{`{"a":1}`, `{"a":1,"b":1}`, `{"c":1}`}, texts{`{"b":1}`, `{"a":1,"c":1}`}},
		{`{"type":"array","uniqueItems":true,"items":{"type":"string"}}`,
			texts{`["b", "a", "ab", ""]`, `["a","\\u0061"]`}, texts{`["a","b","a"]`, `["a","\u0061"]`, `["😀","\ud83d\ude00"]`, `["",""]`}},
		{`{"type":"array","uniqueItems":true,"minItems":3,"items":{"type":"number"}}`,
			texts{`[12,21,1,1.5]`}, texts{`[1,2,1]`, `[1,2,10e-1]`, `[0,1,-0.0 ]`}},
		{`{"type":"array","uniqueItems":true,"minItems":3,"items":{"enum":["ab","abab",null]}}`, texts{`["abab",null,"ab"]`}, texts{`["ab","ab",null]`}},
		{`{"type":"array","uniqueItems":true}`,
			texts{`[{"x":1,"y":2},{"x":2,"y":1},{"x":1},{},[],[[]],[1,1],[1],"1",1,true]`},
			texts{`[{"x":1,"y":[2]},{ "y": [2.0], "x":1}]`, `[[],[ ]]`, `[{"x":1,"x":2}]`, `[true,true]`}},
		{`{"type":"array","uniqueItems":true,"items":{"type":"array","uniqueItems":true,"items":{"enum":[1,2]}}}`,
			texts{`[[1,2],[2,1],[1],[],[2]]`}, texts{`[[1,1]]`, `[[1],[2],[1]]`}},
		{`{"type":"array","anyOf":[{"uniqueItems":true},{"minItems":3}],"items":{"type":"boolean"}}`, texts{`[true,false]`, `[true,true,true]`}, texts{`[true,true]`}},
	} {
		g := compileSchema(t, c, test.schema)
		checkTexts(t, g, test.schema, test.accept, test.reject)
		validate, err := schematest.Validator([]byte(test.schema))
		require.NoError(t, err)
		for _, text := range test.accept {
			assert.NoError(t, validate([]byte(text)), "the test is wrong on %s", text)
		}
		for i := range 10 {
			if text, finished := walk(t, g, rng, 200, i == 0); finished {
				assert.NoError(t, validate(text), "%s gave %s", test.schema, text)
			}
		}
	}
}

func TestAOneOfMayListManyConstants(t *testing.T) {
	branches := make([]string, 600)
	for i := range branches {
		branches[i] = fmt.Sprintf(`{"const":%d}`, i%599)
	}
	g := compileSchema(t, NewCompiler(nil, 0), `{"oneOf":[`+strings.Join(branches, ",")+`]}`)
	checkTexts(t, g, "the oneOf", texts{"1", "598"}, texts{"0", "599"}) // 0 is listed twice.
}

func TestASetWithinPartsHasNoRepeats(t *testing.T) {
	set := Part{JSONSchema: []byte(`{"type":"array","uniqueItems":true,"minItems":2,"items":{"enum":[1,12,"a"]}}`)}
	g := compile(t, NewCompiler(testTokens(), 1<<20), Spec{Parts: []Part{set, {Text: ","}, set}})
	checkTexts(t, g, "the parts", texts{`[1,12],[12,"a",1]`}, texts{`[1,1],[1,12]`, `[1,12],["a","a"]`})
	rng := rand.New(rand.NewPCG(9, 9))
	for range 10 {
		walk(t, g, rng, 100, true)
	}
}

// randomSchema draws on few names and values, so that its keywords often bear on each other.
func randomSchema(rng *rand.Rand, depth int) string {
	keywords := []string{
		`"type":"object"`, `"type":"array"`, `"type":"integer"`, `"type":["number","null"]`, `"type":"string"`,
		`"enum":[1,2,"a",null]`, `"enum":["a","ab",[1],{"a":1},1.5,true]`, `"const":1`, `"minimum":1`, `"maximum":2`, `"multipleOf":2`,
		`"pattern":"^a"`, `"maxLength":1`, `"minItems":2`, `"maxItems":3`, `"uniqueItems":true,"items":{}`, `"required":["a"]`, `"required":["b"]`,
		`"maxProperties":1`, `"minProperties":1`, `"additionalProperties":false`, `"dependentRequired":{"a":["b"]}`,
	}
	nested := []string{
		`"properties":{"a":@}`, `"properties":{"a":@,"b":@}`, `"patternProperties":{"^a":@}`, `"additionalProperties":@`, `"items":@`,
		`"uniqueItems":true,"items":@`, `"prefixItems":[@]`, `"not":@`, `"oneOf":[@,@]`, `"oneOf":[@,@,@]`, `"anyOf":[@,@]`, `"allOf":[@,@]`,
		`"if":@,"then":@,"else":@`, `"dependentSchemas":{"b":@}`, `"propertyNames":@`, `"items":{"$ref":"#"}`,
	}
	var members []string
	for range 1 + rng.IntN(3) {
		member := keywords[rng.IntN(len(keywords))]
		if depth > 0 && rng.IntN(3) > 0 {
			member = nested[rng.IntN(len(nested))]
		}
		for strings.Contains(member, "@") {
			member = strings.Replace(member, "@", randomSchema(rng, depth-1), 1)
		}
		if name, _, _ := strings.Cut(member, ":"); !strings.Contains(strings.Join(members, ""), name) {
			members = append(members, member)
		}
	}
	return "{" + strings.Join(members, ",") + "}"
}

func TestRandomCombinationsAllowOnlyValidValues(t *testing.T) {
	values := strings.Fields(`null true 0 1 1.0 1.5 2 3 "" "a" "ab" "b" [] {}`)
	for _, x := range values[:14] {
		for _, y := range []string{`1`, `"a"`, `[]`} {
			values = append(values, fmt.Sprintf(`[%s,%s]`, x, y), fmt.Sprintf(`{"a":%s,"b":%s}`, x, y), fmt.Sprintf(`{"a":%s,"b":%s}`, y, x))
		}
		values = append(values, "["+x+"]", `{"a":`+x+"}", `{"b":`+x+"}", `{"ab":`+x+"}")
	}
	c, rng := NewCompiler(testTokens(), 8<<20), rand.New(rand.NewPCG(*corpusSeed, 10))
	const schemas = 300
	var compiled, valid, allowed int
	for i := range schemas {
		schema := randomSchema(rng, 2)
		g, err := c.Compile(Spec{JSONSchema: []byte(schema)})
		if err != nil {
			continue
		}
		compiled++
		validate, err := schematest.Validator([]byte(schema))
		require.NoError(t, err)
		for _, value := range values {
			err := validate([]byte(value))
			if accepts(g, value) {
				require.NoError(t, err, "%s allows %s", schema, value)
				allowed++
			}
			if err == nil {
				valid++
			}
		}
		if text, finished := walk(t, g, rng, 60, i%10 == 0); finished {
			require.NoError(t, validate(text), "%s gave %s", schema, text)
		}
	}
	assert.Greater(t, compiled, schemas*8/10)
	assert.Greater(t, allowed, valid*7/10)
}
