// Package configjson decodes a checkpoint's JSON files. Python writes them, and
// takes 20.0 for 20, so an integer may be spelled as a float. Errors are in the
// file's terms, not Go's.
package configjson

import (
	"bytes"
	"encoding/json"
	"encoding/json/jsontext"
	jsonv2 "encoding/json/v2"
	"errors"
	"fmt"
	"math"
	"reflect"
	"strconv"
	"unicode/utf8"
)

// ErrSyntax matches the error for a text that is not JSON.
var ErrSyntax = errors.New("not valid JSON")

// Unmarshal is [json.Unmarshal], except that an int or int32 takes any number
// without a fraction.
func Unmarshal(data []byte, v any) error { return unmarshal(data, v, false) }

// UnmarshalKnown is [Unmarshal], but refuses a key that v has no field for.
func UnmarshalKnown(data []byte, v any) error { return unmarshal(data, v, true) }

func unmarshal(data []byte, v any, knownOnly bool) error {
	integers := jsonv2.JoinUnmarshalers(jsonv2.UnmarshalFromFunc(wholeNumber[int]), jsonv2.UnmarshalFromFunc(wholeNumber[int32]))
	err := jsonv2.Unmarshal(data, v, json.DefaultOptionsV1(), jsonv2.WithUnmarshalers(integers), jsonv2.RejectUnknownMembers(knownOnly))
	if syntax, ok := errors.AsType[*json.SyntaxError](err); ok {
		// The offset counts the byte at fault.
		before := data[:min(max(syntax.Offset-1, 0), int64(len(data)))]
		line, column := 1+bytes.Count(before, []byte("\n")), 1+utf8.RuneCount(before[bytes.LastIndexByte(before, '\n')+1:])
		return fmt.Errorf("%w at line %d, column %d: %w", ErrSyntax, line, column, err)
	}
	mistyped, ok := errors.AsType[*json.UnmarshalTypeError](err)
	switch {
	case !ok:
		return err
	case mistyped.Field == "":
		return fmt.Errorf("it must be %s, not a JSON %s", describe(mistyped.Type), mistyped.Value)
	}
	return fmt.Errorf("%s must be %s, not a JSON %s", mistyped.Field, describe(mistyped.Type), mistyped.Value)
}

func wholeNumber[T int | int32](decoder *jsontext.Decoder, n *T) error {
	if decoder.PeekKind() != '0' {
		return errors.ErrUnsupported // The JSON package then treats it as usual.
	}
	text, err := decoder.ReadValue()
	if err != nil {
		return err
	}
	x, err := strconv.ParseFloat(string(text), 64)
	key := decoder.StackPointer()[min(1, len(decoder.StackPointer())):]
	switch {
	case x != math.Trunc(x):
		return &json.UnmarshalTypeError{Field: string(key), Type: reflect.TypeFor[T](), Value: "number " + string(text)}
	case err != nil || math.Abs(x) >= 1<<53 || float64(T(int64(x))) != x:
		return fmt.Errorf("%s is %s, which is out of range", key, text)
	}
	*n = T(x)
	return nil
}

func describe(t reflect.Type) string {
	switch t.Kind() {
	case reflect.Int, reflect.Int32:
		return "a whole number"
	case reflect.Float32, reflect.Float64:
		return "a number"
	case reflect.Bool:
		return "true or false"
	case reflect.String:
		return "a string"
	case reflect.Slice:
		return "a list"
	}
	return "a JSON object"
}
