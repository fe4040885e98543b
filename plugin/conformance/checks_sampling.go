package conformance

import (
	"math"
	"slices"

	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/conformance/internal/reference"
)

func logprobChecks() []check {
	return []check{
		{name: "logprobs/counts_differ_by_request", suspect: "one count of top logprobs for the whole batch", run: func(d *driver) {
			d.generate(3, d.add(d.text(0, 3), plugin.Sampling{}), d.add(d.text(1, 4), plugin.Sampling{Logprobs: true}),
				d.add(d.text(2, 5), plugin.Sampling{Logprobs: true, TopLogprobs: 20}), d.add(d.text(3, 6), plugin.Sampling{PromptLogprobs: true}))
		}},
		{name: "logprobs/before_the_controls", suspect: "logprobs or ranks that are taken after the sampling controls", run: func(d *driver) {
			s := penalised()
			s.Temperature, s.TopK = 0.5, 2
			d.solo(d.text(0, 4), s, 6)
		}},
		{name: "logprobs/prompt_in_chunks", suspect: "the last position of a chunk, which scores the first token of the next", run: func(d *driver) {
			d.prefill(d.add(d.text(0, 90), scored()), 70)
		}},
		{name: "logprobs/prompt_once_despite_preemption", suspect: "a count of reported positions that is reset on resume", run: func(d *driver) {
			r := d.add(d.text(0, 14), scored())
			d.step(r.chunk(6))
			d.preempt(r)
			d.prefill(r, 9)
			d.preempt(r)
			d.generate(2, r)
		}},
	}
}

// favouring lifts three tokens above all others, so that they recur.
func favouring() plugin.Sampling {
	return plugin.Sampling{LogitBias: map[int32]float32{30: 20, 31: 17, 32: 14}}
}

// penalised makes each pick depend on the output so far.
func penalised() plugin.Sampling {
	s := favouring()
	s.Logprobs, s.TopLogprobs, s.FrequencyPenalty, s.PresencePenalty = true, 8, 4, 2
	return s
}

// samplingChecks ask for no logprobs, which may take a platform another way. Each
// runs beside a request without controls, which they must not touch.
func samplingChecks() []check {
	control := func(name, suspect string, sampling func(d *driver, prompt []int32) plugin.Sampling) check {
		return check{name: "sampling/" + name, suspect: suspect, once: true, run: func(d *driver) {
			prompt := append(d.text(0, 3), 30, 30, 30, 30)
			d.generate(12, d.add(d.text(1, 2), plugin.Sampling{}), d.add(prompt, sampling(d, prompt)))
		}}
	}
	with := func(edit func(*plugin.Sampling)) func(*driver, []int32) plugin.Sampling {
		return func(*driver, []int32) plugin.Sampling {
			s := favouring()
			edit(&s)
			return s
		}
	}
	return []check{
		control("greedy", "the argmax, or the row of logits that it reads", with(func(s *plugin.Sampling) { s.LogitBias = nil })),
		control("allowed_tokens", "AllowedTokens, which no bias overrides", with(func(s *plugin.Sampling) { s.AllowedTokens = []int32{0, 64, 299} })),
		control("logit_bias", "LogitBias", func(d *driver, prompt []int32) plugin.Sampling {
			return plugin.Sampling{LogitBias: map[int32]float32{d.model.Predict(prompt).Ranked[0]: -100, 7: 5, 299: 5}}
		}),
		control("min_tokens", "MinTokens, which bars StopTokens for exactly that many output tokens", with(func(s *plugin.Sampling) {
			s.LogitBias[30], s.MinTokens, s.StopTokens = 50, 5, []int32{30}
		})),
		control("repetition_penalty", "RepetitionPenalty, which counts the prompt too, and follows the bias", with(func(s *plugin.Sampling) { s.RepetitionPenalty = 3 })),
		control("repetition_penalty_below_zero", "RepetitionPenalty, which multiplies a negative logit", with(func(s *plugin.Sampling) {
			s.AllowedTokens, s.LogitBias, s.RepetitionPenalty = []int32{30, 31}, map[int32]float32{30: -20, 31: -35}, 3
		})),
		control("frequency_penalty", "FrequencyPenalty, which counts each time in the output", with(func(s *plugin.Sampling) { s.FrequencyPenalty = 3 })),
		control("presence_penalty", "PresencePenalty, which counts the output alone, once", with(func(s *plugin.Sampling) { s.PresencePenalty = 12 })),
		{name: "sampling/penalties_count_earlier_output", suspect: "penalties or MinTokens that forget a new request's earlier output", run: func(d *driver) {
			s := penalised()
			s.LogitBias[33], s.MinTokens, s.StopTokens = 40, 9, []int32{33}
			d.generate(6, d.adopt(d.solo(d.text(0, 4), s, 6), 6))
		}},
		{name: "sampling/ties", suspect: "an argmax that does not take the lowest id", run: func(d *driver) {
			// In float32 this bias absorbs any logit.
			r := d.solo(d.text(0, 3), plugin.Sampling{LogitBias: map[int32]float32{200: 1e10, 41: 1e10, 42: 1e10}}, 3)
			d.require(slices.Equal(r.output(), []int32{41, 41, 41}), "tokens 41, 42 and 200 tie, but the output is %v", r.output())
		}},
	}
}

// drawChecks compare how often tokens are drawn with the reference. Each filter is
// set well clear of the rounding, to keep a known number of tokens.
func drawChecks() []check {
	draw := func(name, suspect string, kept int, sampling func(p []float64) plugin.Sampling) check {
		return check{name: "sampling/" + name, suspect: suspect, once: true, run: func(d *driver) {
			prompt, p := d.threeFavourites()
			d.draw(prompt, sampling(p), kept)
		}}
	}
	return []check{
		draw("low_temperature", "Temperature", 0, func([]float64) plugin.Sampling { return plugin.Sampling{Temperature: 0.4} }),
		draw("high_temperature", "Temperature", 0, func([]float64) plugin.Sampling { return plugin.Sampling{Temperature: 3} }),
		draw("top_k", "TopK", 3, func([]float64) plugin.Sampling { return plugin.Sampling{Temperature: 1, TopK: 3} }),
		draw("top_p", "TopP, which keeps the token that reaches it", 3, func(p []float64) plugin.Sampling {
			return plugin.Sampling{Temperature: 1, TopP: float32(p[0] + p[1] + p[2]/2)}
		}),
		draw("min_p", "MinP, which follows the temperature", 3, func(p []float64) plugin.Sampling {
			return plugin.Sampling{Temperature: 2, MinP: float32(math.Sqrt(math.Sqrt(p[2]*p[3]) / p[0]))}
		}),
		draw("top_k_then_top_p", "TopP, which applies to what TopK has kept", 2, func(p []float64) plugin.Sampling {
			return plugin.Sampling{Temperature: 1, TopK: 3, TopP: float32((p[0] + p[1]/2) / (p[0] + p[1] + p[2]))}
		}),
	}
}

// threeFavourites returns a prompt after which three tokens are about as likely and
// the rest far less so, with the probabilities of the likeliest four.
func (d *driver) threeFavourites() (prompt []int32, p []float64) {
	for number := 0; ; number++ {
		prompt, p = d.text(number, 2), nil
		next := d.model.Predict(prompt)
		for _, token := range next.Ranked[:4] {
			p = append(p, math.Exp(next.Logprobs[token]))
		}
		if p[2] > p[0]/2 && p[2] > 2*p[3] && p[0]+p[1]+p[2] < 0.6 {
			return prompt, p
		}
	}
}

// draw samples one token under many seeds, from the likeliest kept or, at 0, from all.
func (d *driver) draw(prompt []int32, s plugin.Sampling, kept int) {
	const draws = 10 * maxNumSeqs
	counts := map[int32]int{}
	for range draws / maxNumSeqs {
		requests := make([]*request, maxNumSeqs)
		for i := range requests {
			s.Seed++
			requests[i] = d.add(prompt, s)
		}
		d.generate(1, requests...)
		for _, r := range requests {
			counts[r.output()[0]]++
		}
		d.finish(requests...)
	}

	next := d.model.Predict(prompt)
	var scaled []float64
	for rank, token := range next.Ranked {
		if kept == 0 || rank < kept {
			scaled = append(scaled, next.Logits[token]/float64(s.Temperature))
		}
	}
	got, p := 0, 0.0
	for rank, logprob := range reference.LogSoftmax(scaled)[:min(3, len(scaled))] {
		got, p = got+counts[next.Ranked[rank]], min(p+math.Exp(logprob), 1)
		// Five standard deviations, and what rounding can shift.
		variance := draws * p * (1 - p)
		bound := 2 + 5*math.Sqrt(variance) + variance*d.tolerance()/float64(s.Temperature)
		d.require(math.Abs(float64(got)-draws*p) <= bound, "of %d draws with different seeds, %d were among the likeliest %d tokens, not %.0f ± %.0f",
			draws, got, rank+1, draws*p, bound)
	}
}

// dice picks among four tokens almost evenly. The biases fix their order and the
// temperature drowns the logits, so on any platform the random number alone decides.
func dice(seed uint64) plugin.Sampling {
	return plugin.Sampling{
		Temperature: 1e5, Seed: seed,
		AllowedTokens: []int32{1, 2, 3, 4}, LogitBias: map[int32]float32{1: 100, 2: 200, 3: 300, 4: 400},
	}
}

// rolls makes it unlikely, at 4⁻¹², that two runs of dice agree by chance.
const rolls = 12

func (d *driver) sameRolls(how string, got, want *request) {
	d.require(slices.Equal(got.output()[:rolls], want.output()), "the same seed gives %v alone, but %v %s", want.output(), got.output(), how)
}

func seedChecks() []check {
	return []check{
		{name: "seed/varies", suspect: "a random number that ignores the seed, the sample index or the position", run: func(d *driver) {
			second := dice(1)
			second.SampleIndex = 1
			prompt := d.text(0, 3)
			r, others := d.add(prompt, dice(1)), []*request{d.add(prompt, dice(2)), d.add(prompt, dice(1<<40+1)), d.add(prompt, second)}
			d.generate(rolls, append(others, r)...)
			for _, other := range others {
				d.require(!slices.Equal(r.output(), other.output()), "seed %d with sample index %d gives %v, just as seed 1 with index 0 does",
					other.sampling.Seed, other.sampling.SampleIndex, r.output())
			}
			d.require(slices.Min(r.output()) != slices.Max(r.output()), "four even choices gave %v", r.output())
		}},
		{name: "seed/repeats_in_any_batch", suspect: "a generator that requests share", run: func(d *driver) {
			want, r := d.solo(d.text(0, 3), dice(1), rolls), d.add(d.text(0, 3), dice(1))
			d.generate(rolls, d.add(d.text(1, 5), dice(2)), r)
			d.sameRolls("in a batch", r, want)
		}},
		{name: "seed/survives_preemption_and_restart", suspect: "a generator with state, where a function of the position is needed", run: func(d *driver) {
			want, resumed := d.solo(d.text(0, 3), dice(1), rolls), d.solo(d.text(0, 3), dice(1), 3)
			d.preempt(resumed)
			d.prefill(resumed, 2)
			adopted := d.adopt(want, 4)
			d.generate(rolls-4, resumed, adopted)
			d.sameRolls("when preempted", resumed, want)
			d.sameRolls("when sent as new with its earlier output", adopted, want)
		}},
	}
}
