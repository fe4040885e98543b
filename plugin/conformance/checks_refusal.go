package conformance

import (
	"slices"

	"github.com/belay-engine/belay/plugin"
)

// refusalChecks each spoil a step that has one new request and one cached.
func refusalChecks() []check {
	return []check{
		refusal("unknown_capability", "it requires a capability that no plugin has", func(_ *driver, p *plan) {
			p.Requires = []plugin.Capability{"conformance_unknown"}
		}),
		refusal("unknown_id", "a cached request's id is unknown", func(_ *driver, p *plan) { p.Cached[0].ID += 1000 }),
		refusal("id_in_use", "a new request has the id of a running one", func(_ *driver, p *plan) { p.New[0].ID, p.Cached = p.Cached[0].ID, nil }),
		refusal("scheduled_twice", "a request is scheduled twice", func(_ *driver, p *plan) { p.New = append(p.New, p.New[0]) }),
		refusal("finished_and_scheduled", "it finishes a request that it continues", func(_ *driver, p *plan) {
			p.Finished = append(p.Finished, p.Cached[0].ID)
		}),
		refusal("empty_prompt", "a prompt is empty", func(_ *driver, p *plan) { p.New[0].Prompt = nil }),
		refusal("token_past_vocabulary", "a token is outside the vocabulary", func(d *driver, p *plan) { p.New[0].Prompt[1] = int32(d.model.VocabSize) }),
		refusal("negative_token", "a token is negative", func(_ *driver, p *plan) { p.New[0].Prompt[1] = -1 }),
		refusal("bias_past_vocabulary", "LogitBias names a token outside the vocabulary", func(d *driver, p *plan) {
			p.New[0].Sampling.LogitBias = map[int32]float32{int32(d.model.VocabSize): 1}
		}),
		refusal("negative_temperature", "a temperature is negative", func(_ *driver, p *plan) { p.New[0].Sampling.Temperature = -1 }),
		refusal("nothing_scheduled", "a request has no token scheduled", func(_ *driver, p *plan) { p.Cached[0].NumScheduled = 0 }),
		refusal("past_known_tokens", "it schedules more tokens than a request has", func(_ *driver, p *plan) { p.New[0].NumScheduled++ }),
		refusal("drafts_not_configured", "it has a draft, and NumSpeculativeTokens is 0", func(_ *driver, p *plan) {
			p.Cached[0].Drafts, p.Cached[0].NumScheduled = []int32{1}, 2
		}),
		refusal("block_past_pool", "a block is outside the pool", func(d *driver, p *plan) { p.New[0].Blocks[0][0] = int32(d.config.NumBlocks) }),
		refusal("negative_block", "a block id is negative", func(_ *driver, p *plan) { p.New[0].Blocks[0][0] = -1 }),
		refusal("too_few_blocks", "a request's blocks cannot hold its tokens", func(d *driver, p *plan) {
			p.New[0] = d.filler(p.New[0], len(p.New[0].Blocks[0])*d.config.BlockSize+1)
			p.New[0].Blocks[0] = p.New[0].Blocks[0][1:]
		}),
		refusal("too_many_blocks", "a request has a block more than MaxModelLen needs", func(d *driver, p *plan) {
			p.New[0].Blocks[0] = slices.Repeat(p.New[0].Blocks[0][:1], d.blocksFor(d.config.MaxModelLen)+1)
		}),
		refusal("past_max_model_len", "a request is longer than MaxModelLen", func(d *driver, p *plan) {
			p.New[0] = d.filler(p.New[0], d.config.MaxModelLen+1)
		}),
		refusal("too_many_requests", "it has more requests than MaxNumSeqs", func(d *driver, p *plan) {
			for len(p.New) < d.config.MaxNumSeqs {
				p.New = append(p.New, d.filler(p.New[0], 1))
			}
		}),
		refusal("too_many_tokens", "it has more tokens than MaxNumBatchedTokens", func(d *driver, p *plan) {
			for left := d.config.MaxNumBatchedTokens - p.New[0].NumScheduled; left > 0; left -= d.config.MaxModelLen {
				p.New = append(p.New, d.filler(p.New[0], min(left, d.config.MaxModelLen)))
			}
		}),
		needing(plugin.Images, refusal("image_without_tower", "it has an image, and MaxImagePixels is 0", func(_ *driver, p *plan) {
			p.New[0].Images = []plugin.Image{{Len: 1, Width: 1, Height: 1, RGB: make([]byte, 3), Std: [3]float32{1, 1, 1}}}
		})),
		needing(plugin.LoRA, refusal("lora_not_configured", "it loads an adapter, and MaxLoRAs is 0", func(d *driver, p *plan) {
			p.Controls.LoadAdapters = []plugin.Adapter{d.newAdapter(1, "").Adapter}
		})),
	}
}

func needing(capability plugin.Capability, c check) check {
	c.needs = capability
	return c
}

// refusal checks that a spoilt step is refused as a whole: the request that it
// finishes lives on, and the two that it schedules can be scheduled again.
func refusal(name, fault string, spoil func(*driver, *plan)) check {
	return check{name: "refuse/" + name, suspect: "a step that is not validated as a whole before any of it is applied", run: func(d *driver) {
		r := d.crowd(3)
		d.generate(1, r[0], r[1])
		p := d.plan(r[1].rest(), r[2].rest())
		p.Finished = append(p.Finished, r[0].id)
		spoil(d, p)
		d.refuse(p, fault)
		d.generate(1, r...)
	}}
}

// spoiler gives a step a fault.
type spoiler struct {
	fault string
	spoil func(*plan)
}

// refuseEach spoils a new request's step in each of the ways, and then runs it unspoilt.
func (d *driver) refuseEach(r *request, spoilers []spoiler) {
	for _, s := range spoilers {
		p := d.plan(r.rest())
		s.spoil(p)
		d.refuse(p, s.fault)
	}
	d.step(r.rest())
}

// filler returns a new request of n tokens, all stored in the first block of like.
func (d *driver) filler(like plugin.NewRequest, n int) plugin.NewRequest {
	d.lastID++
	return plugin.NewRequest{
		ID: d.lastID, Work: plugin.Work{NumScheduled: n}, Prompt: d.text(0, n),
		Blocks: [][]int32{slices.Repeat(like.Blocks[0][:1], d.blocksFor(n))},
	}
}
