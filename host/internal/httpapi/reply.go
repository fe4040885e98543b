package httpapi

import (
	"maps"

	"github.com/belay-engine/belay/host"
	"github.com/belay-engine/belay/host/internal/turn"
)

// Reply is the model's reply to a conversation, as it is generated.
type Reply struct {
	generation *Generation
	reader     *turn.Reply
}

// Converse starts the next turn of a conversation. It empties r, whose texts are
// parts of the body. The reply must be closed.
func (x *Exchange) Converse(d Delivery, r *turn.Request) (*Reply, error) {
	if err := x.service.Engine.CheckGenerates(); err != nil {
		return nil, err
	}
	if r.ToolChoice.Mode == turn.Required || r.Params.Constraint == nil {
		spellings := Spellings{}
		maps.Copy(spellings, d.Spellings)
		d.Spellings, spellings[ConstraintField] = spellings, "tools"
	}
	request, reader, err := x.service.Model.Begin(x.Request.Context(), *r)
	if *r = (turn.Request{}); err != nil {
		return nil, d.Spellings.translate(err)
	}
	g, err := x.Generate(d, request.Params, request.Prompt)
	if err != nil {
		reader.Close()
		return nil, err
	}
	return &Reply{g, reader}, nil
}

// Plain reports whether the reply can have neither reasoning nor calls.
func (r *Reply) Plain() bool { return r.reader.Plain() }

// Each passes take the events of each step of each sample, of which there is at least one.
func (r *Reply) Each(take func(step []turn.Event) error) error {
	return r.generation.Each(func(piece host.Output, _ bool) error { return take(r.reader.Read(piece)) })
}

// Answers waits for every sample's whole answer. It needs [Delivery.Keep].
func (r *Reply) Answers() ([]turn.Answer, error) {
	answers := make([]turn.Answer, r.generation.Samples())
	return answers, r.Each(func(step []turn.Event) error {
		for _, e := range step {
			answers[e.Sample].Add(e)
		}
		return nil
	})
}

// Close aborts the samples that have not ended.
func (r *Reply) Close() {
	r.generation.Close()
	r.reader.Close()
}
