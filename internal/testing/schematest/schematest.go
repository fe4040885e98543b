// Package schematest gives tests varied JSON Schemas, and an independent validator for what is
// generated under them.
package schematest

import (
	"bytes"
	_ "embed" // for the written schemas
	"errors"
	"math/rand/v2"
	"unicode/utf8"

	"github.com/dlclark/regexp2/v2"
	"github.com/santhosh-tekuri/jsonschema/v6"
)

// written holds one schema a line, in the styles of Pydantic and Zod.
//
//go:embed written.jsonl
var written string

// Schemas returns n satisfiable schemas, always the same: the written ones, and then generated
// ones. Most keep their values short even when tokens are picked at random.
func Schemas(n int) [][]byte {
	schemas := bytes.Split(bytes.TrimSpace([]byte(written)), []byte("\n"))
	seen := map[string]bool{}
	g := generator{rand.New(rand.NewPCG(1, 2))}
	for len(schemas) < n {
		if s := g.document(); !seen[s] {
			seen[s], schemas = true, append(schemas, []byte(s))
		}
	}
	return schemas[:n]
}

// Validate checks that instance is one JSON value, in valid UTF-8, that satisfies schema under
// draft 2020-12 with formats asserted and ECMA-262 patterns.
func Validate(schema, instance []byte) error {
	validate, err := Validator(schema)
	if err != nil {
		return err
	}
	return validate(instance)
}

// Validator returns Validate for one schema, compiled once.
func Validator(schema []byte) (func(instance []byte) error, error) {
	document, err := jsonschema.UnmarshalJSON(bytes.NewReader(schema))
	if err != nil {
		return nil, err
	}
	const location = "urn:schema"
	c := jsonschema.NewCompiler()
	c.AssertFormat()
	c.UseRegexpEngine(compileECMA)
	c.UseLoader(jsonschema.SchemeURLLoader{}) // A $ref reads no file.
	if err := c.AddResource(location, document); err != nil {
		return nil, err
	}
	compiled, err := c.Compile(location)
	if err != nil {
		return nil, err
	}
	return func(instance []byte) error {
		if !utf8.Valid(instance) {
			return errors.New("the instance is not valid UTF-8")
		}
		v, err := jsonschema.UnmarshalJSON(bytes.NewReader(instance))
		if err != nil {
			return err
		}
		return compiled.Validate(v)
	}, nil
}

type ecmaRegexp struct{ *regexp2.Regexp }

func compileECMA(expr string) (jsonschema.Regexp, error) {
	re, err := regexp2.Compile(expr, regexp2.ECMAScript|regexp2.Unicode)
	return ecmaRegexp{re}, err
}

func (re ecmaRegexp) MatchString(s string) bool {
	matched, err := re.Regexp.MatchString(s)
	return matched && err == nil
}
