package schematest

import (
	"fmt"
	"math/rand/v2"
	"strings"
)

// generator writes schemas as text, which keeps the order of their properties.
type generator struct{ *rand.Rand }

func (g generator) pick(options ...string) string { return options[g.IntN(len(options))] }

func (g generator) document() string {
	tree := fmt.Sprintf(`{"type":"object","properties":{"v":%s,"next":{"anyOf":[{"$ref":"#/$defs/tree"},{"type":"null"}]}},"required":["next"]}`, g.scalar())
	root := g.schema(2)
	if g.IntN(2) == 0 {
		root = g.object(2, "")
	}
	if !strings.Contains(root, "$ref") {
		return root
	}
	return fmt.Sprintf(`{"$defs":{"tree":%s,"leaf":%s},%s`, tree, g.scalar(), root[1:])
}

func (g generator) schema(depth int) string {
	if depth == 0 {
		return g.scalar()
	}
	switch g.IntN(10) {
	case 0, 1:
		return g.object(depth, "")
	case 2, 3:
		return g.array(depth)
	case 4:
		return fmt.Sprintf(`{"anyOf":[%s,%s]}`, g.schema(depth-1), g.schema(depth))
	case 5:
		return fmt.Sprintf(`{"oneOf":[%s,%s]}`, g.object(depth, "cat"), g.object(depth, "car"))
	case 6:
		return g.pick(`{"$ref":"#/$defs/tree"}`, `{"$ref":"#/$defs/leaf","title":"Leaf"}`,
			`{"allOf":[{"$ref":"#/$defs/tree"},{"required":["v"]}]}`)
	}
	return g.scalar()
}

// object returns an object's schema. A tag becomes the constant of its first property.
func (g generator) object(depth int, tag string) string {
	names := []string{`"id"`, `"name"`, `"na"`, `"a b"`, `"é"`, `"q\"\\"`, `"日本"`, `""`, `"type"`, `"x\n"`}
	var properties, required []string
	if tag != "" {
		properties, required = []string{fmt.Sprintf(`"kind":{"const":%q}`, tag)}, []string{`"kind"`}
	}
	for _, i := range g.Perm(len(names))[:1+g.IntN(3)] {
		if properties = append(properties, names[i]+":"+g.schema(depth-1)); g.IntN(3) > 0 {
			required = append(required, names[i])
		}
	}
	extra := g.pick(``, ``, `,"additionalProperties":false`, `,"minProperties":1`,
		fmt.Sprintf(`,"additionalProperties":%s,"propertyNames":{"maxLength":4},"maxProperties":%d`, g.scalar(), len(required)+1))
	return fmt.Sprintf(`{"type":"object","properties":{%s},"required":[%s]%s}`,
		strings.Join(properties, ","), strings.Join(required, ","), extra)
}

func (g generator) array(depth int) string {
	least, item := g.IntN(3), g.schema(depth-1)
	return g.pick(
		fmt.Sprintf(`{"type":"array","items":%s,"minItems":%d,"maxItems":%d}`, item, least, least+g.IntN(3)),
		fmt.Sprintf(`{"type":"array","items":%s}`, item),
		fmt.Sprintf(`{"type":"array","prefixItems":[%s,%s],"items":false,"minItems":%d}`, item, g.scalar(), least),
		fmt.Sprintf(`{"type":"array","prefixItems":[%s],"items":%s,"maxItems":3}`, g.scalar(), item))
}

func (g generator) scalar() string {
	least, low := g.IntN(4), g.IntN(400)-200
	lower, upper := g.pick("minimum", "exclusiveMinimum"), g.pick("maximum", "exclusiveMaximum")
	return g.pick(
		g.pick(`{"type":"boolean"}`, `{"type":"null"}`, `{"type":"integer"}`, `{"type":"number"}`, `{"type":["integer","null"]}`),
		fmt.Sprintf(`{"type":%s,"minLength":%d,"maxLength":%d}`, g.pick(`"string"`, `["string","boolean"]`), least, least+g.IntN(10)),
		fmt.Sprintf(`{"type":"string","format":%q}`, g.pick("date", "time", "date-time", "duration", "uuid", "ipv4", "ipv6")),
		fmt.Sprintf(`{"type":"string","format":%q,"maxLength":%d}`, g.pick("email", "uri", "hostname"), 12+g.IntN(12)),
		fmt.Sprintf(`{"type":"string","pattern":%q,"minLength":%d,"maxLength":%d}`,
			g.pick(`^[A-Z]{2}-\d{3}$`, `ab`, `^\w+\s\S+$`, `^(ab|cde)+$`, `[é-ü]$`, `^["\\\n]+$`, `^[^a-z]+$`), least, 6+g.IntN(6)),
		fmt.Sprintf(`{"type":"integer",%q:%d,%q:%d}`, lower, low, upper, low+2+g.IntN(2000)),
		fmt.Sprintf(`{"type":"number",%q:%.2f,%q:%.3f}`, lower, float64(low)/100, upper, float64(low)/100+0.002+g.Float64()),
		fmt.Sprintf(`{"type":%q,%q:%d,"multipleOf":%s}`, g.pick("integer", "number"), g.pick(lower, upper), low, g.pick("1", "7", "0.25")),
		g.pick(`{"enum":["red","green","gr\"ey","😀"]}`, `{"enum":[1,12,1.5,-3,null,true,"1"]}`, `{"const":{"a":[1,"b"],"c":{}}}`,
			`{"type":"string","enum":["a","abc",3],"minLength":2}`, `{"enum":[[],[1],[1,2]]}`))
}
