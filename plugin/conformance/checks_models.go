package conformance

import (
	"math/rand/v2"
	"reflect"
	"slices"

	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/conformance/internal/reference"
)

const qwen3MoE = "Qwen3MoeForCausalLM"

// operatorChecks each run the simplest model that needs an optional operator.
func operatorChecks() []check {
	checks := []check{
		{name: "operator/combine", settings: settings{architecture: "GraniteForCausalLM"},
			suspect: "Combine, which applies Granite's multipliers, or a scale of the scores that is not attention.Spec's"},
		{name: "operator/experts_softmax", settings: settings{architecture: qwen3MoE},
			suspect: "Experts: the choice of the best TopK, Routing.Normalize, or the order of tokens after they are grouped by expert"},
		{name: "operator/experts_grouped_sigmoid", settings: settings{architecture: "Glm4MoeForCausalLM"},
			suspect: "the correction bias, which chooses experts but does not weigh them, the groups, Routing.Scale, or Combine, which adds the shared expert"},
		{name: "operator/sigmoid_gate", settings: settings{architecture: "Qwen2MoeForCausalLM"},
			suspect: "SigmoidGate with a gate of one column, which weighs the shared expert, or weights that are normalized without Routing.Normalize"},
		{name: "operator/slice_columns", settings: settings{architecture: "MiniMaxM2ForCausalLM", shared: true},
			suspect: "SliceColumns, which takes a device's own heads from a norm over all of them"},
		{name: "operator/geglu", settings: settings{architecture: gemma3, window: noWindow},
			suspect: "GeGLU, whose GELU is the tanh approximation, or attention with heads of size 256"},
		{name: "operator/experts_clipped", settings: settings{architecture: gptOSS, window: noWindow},
			suspect: "ExpertsShape.Clipping, the biases of the experts and the router, or else the attention sinks"},
	}
	for i := range checks {
		checks[i].run, checks[i].once = longRun, true
	}
	return append(checks, check{
		name: "invariance/experts", needs: plugin.BatchInvariant, bare: true, once: true, run: expertsInAnyBatch,
		suspect: "a sum whose order depends on how many tokens an expert gets; if that is intended, do not declare batch_invariant",
	})
}

func architectureChecks() (checks []check) {
	for _, config := range reference.Configs() {
		class := config.Architectures[0]
		if !config.Ordinary() {
			continue // The checks of its cache run it.
		}
		checks = append(checks, check{
			name: "architecture/" + class, settings: settings{architecture: class}, once: true, run: shortRun,
			suspect: "what sets this model apart: biases, norms of Q and K, the head size, the number of heads in a group, or its router",
		})
	}
	return checks
}

// steadyTokens is how many tokens a steady request may generate.
const steadyTokens = 3

// steady adds a request with a prompt of n tokens, for any model. At a near tie
// between experts, or in an indexer's choice, a correct device may differ widely from the
// reference, so the prompt has no such tie. Nor has the output, which may only repeat one token.
func (d *driver) steady(number, n int) *request {
	if !d.model.Chooses() {
		return d.add(d.text(number, n), scored())
	}
	rng := rand.New(rand.NewPCG(uint64(number), 7))
	// next returns a token that is decisive after the text, so many times in a row.
	next := func(text []int32, times int) int32 {
		for _, token := range rng.Perm(d.model.VocabSize) {
			for longer := append(slices.Clone(text), int32(token)); d.model.Decisive(longer, d.tolerance()); longer = append(longer, int32(token)) {
				if len(longer) == len(text)+times {
					return int32(token)
				}
			}
		}
		d.failf("the suite finds no token without a near tie in a router or an indexer after %v", text)
		return 0
	}
	var prompt []int32
	for range n {
		prompt = append(prompt, next(prompt, 1))
	}
	sampling := scored()
	sampling.AllowedTokens = []int32{next(prompt, steadyTokens-1)}
	return d.add(prompt, sampling)
}

// shortRun has a prompt in two chunks beside a whole one, and then decodes.
func shortRun(d *driver) {
	a, b := d.steady(0, 20), d.steady(1, 5)
	d.step(a.chunk(9), b.rest())
	d.generate(steadyTokens-1, a, b)
	d.generate(1, a)
}

// longRun has steps in which an expert gets no token, one or many.
func longRun(d *driver) {
	d.generate(steadyTokens, d.steady(0, 1))
	requests := []*request{d.steady(0, 70), d.steady(1, 33), d.steady(2, 2), d.steady(3, 7), d.steady(4, 1)}
	d.step(requests[0].chunk(3), requests[1].rest())
	d.generate(steadyTokens-1, requests...)
	d.generate(1, requests[2:]...)
}

func expertsInAnyBatch(d *driver) {
	d.use(settings{architecture: qwen3MoE, dtype: d.description.DTypes[0]})
	d.sameInABatch("a mixture of experts")
}

// sameInABatch holds a model with near ties to its own results.
func (d *driver) sameInABatch(what string) {
	alone, mixed := d.steady(0, 20), d.steady(0, 20)
	d.prefill(alone, 1)
	d.generate(steadyTokens-1, alone)
	d.generate(steadyTokens, d.steady(1, 33), mixed, d.steady(2, 2))
	d.require(reflect.DeepEqual(alone.promptLogprobs, mixed.promptLogprobs) && reflect.DeepEqual(alone.logprobs, mixed.logprobs),
		"the plugin declares batch_invariant, but %s gives a request other logprobs in a batch than alone, a token at a time", what)
}
