package openai

import (
	"slices"
	"strings"

	"github.com/belay-engine/belay/host"
	"github.com/belay-engine/belay/host/internal/httpapi"
)

// maxTriggers bounds a structural tag's triggers, each of which is compared with every structure.
const maxTriggers = 64

// tagConstraint reads a structural tag: the text is free, but a trigger in it must
// begin one of the structures, which is JSON between two literals.
func tagConstraint(v httpapi.Value) host.Constraint {
	tag := v.EmbeddedObject().Object()
	tag.Get("format").Is(false, "absent: Belay takes the form with structures and triggers, or else a grammar")
	free := host.Part{Without: tag.Get("triggers").Phrases(maxTriggers)}
	var structures []host.Part
	for _, item := range tag.Get("structures").List(httpapi.MaxTools) {
		s := item.Object()
		begin := s.Get("begin").Text()
		if !slices.ContainsFunc(free.Without, func(trigger string) bool { return strings.HasPrefix(begin, trigger) }) {
			s.Get("begin").MustBe("a text that starts with one of the triggers")
		}
		structures = append(structures, host.Part{Sequence: []host.Part{
			{Text: begin}, {JSONSchema: schemaConstraint(s.Get("schema")).JSONSchema}, {Text: s.Get("end").Text()},
		}})
	}
	if len(structures) == 0 {
		tag.Get("structures").MustBe("an array of at least one structure")
	}
	return host.Constraint{Parts: []host.Part{free, {Optional: true, Repeated: true, Sequence: []host.Part{{AnyOf: structures}, free}}}}
}
