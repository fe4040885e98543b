//go:build linux && cgo

package ascend

import (
	"github.com/belay-engine/belay/ascend/internal/cann"
	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
)

const (
	// normalizingEps keeps the sum of a token's sigmoids above zero.
	normalizingEps = 1e-20
	// CANN always divides sigmoid weights by eps plus their sum. An eps this large
	// absorbs any such sum in float32, and a scale as large then undoes the division
	// exactly. That gives weights that are not normalized, with no further operator.
	absorbingEps = 0x1p40
)

// router chooses each token's experts, all in float32.
type router struct {
	device.Routing
	// Either bias is absent if the layer has none.
	weight, bias, correctionBias cann.Tensor
}

// routerScratch holds a router's operands and results.
type routerScratch struct{ x, logits, scores, experts, weights, scaled scratch }

// withoutIdleGroups drops groups that rule no expert out, and CANN's limits on them.
func withoutIdleGroups(r device.Routing) device.Routing {
	if r.TopGroups == r.Groups {
		r.Groups, r.TopGroups = 1, 1
	}
	return r
}

// checkRouting refuses what the gating operators would.
func checkRouting(r device.Routing) error {
	r = withoutIdleGroups(r)
	groupSize := r.Experts / r.Groups
	switch padded := r.Groups * roundUp(groupSize, cann.GroupAlignment); {
	case r.Experts > cann.MaxExperts:
		return plugin.Refuse("the model has %d experts in a layer, and Ascend's routing takes %d at most"+otherDevice,
			r.Experts, cann.MaxExperts)
	case r.TopK > cann.MaxTopK:
		return plugin.Refuse("the model chooses %d experts for a token, and Ascend's routing takes %d at most"+otherDevice,
			r.TopK, cann.MaxTopK)
	case r.Scoring == device.Softmax && r.Groups == 1:
		return nil
	case r.Scoring == device.Softmax && r.Normalize:
		return plugin.Refuse("the model's router has softmax scores, groups and norm_topk_prob, and Ascend's gating " +
			"takes only two of those together" + otherDevice)
	case groupSize < cann.MinGroupSize:
		return plugin.Refuse("the model's router has groups of %d experts, and Ascend's gating needs %d at least"+otherDevice,
			groupSize, cann.MinGroupSize)
	case padded > cann.MaxGroupedExperts:
		return plugin.Refuse("the model's router has %d experts, or %d with each group padded to a multiple of %d, "+
			"and Ascend's gating takes %d at most"+otherDevice, r.Experts, padded, cann.GroupAlignment, cann.MaxGroupedExperts)
	}
	return nil
}

func (d *dev) newRouter(spec device.ExpertsSpec) (router, error) {
	weight, err := d.uploadBytes(plugin.Float32, spec.HiddenSize, spec.Router.As(plugin.Float32).Data)
	r := router{Routing: withoutIdleGroups(spec.Routing), weight: matrix(weight)}
	if err == nil && spec.Biased {
		r.bias, err = uploadVector(d, plugin.Float32, spec.RouterBias.Float32s())
	}
	if err == nil && len(spec.CorrectionBias.Data) > 0 {
		r.correctionBias, err = uploadVector(d, plugin.Float32, spec.CorrectionBias.Float32s())
	}
	return r, err
}

// route returns the experts of each row of x and their weights, with TopK columns each.
func (d *dev) route(x device.Tensor, r *router) (experts, weights cann.Tensor) {
	s := &d.moe.router
	floats := func(room *scratch, cols int) cann.Tensor { return matrix(d.borrow(room, plugin.Float32, x.Rows, cols)) }
	wide := floats(&s.x, x.Cols)
	g := cann.Gating{
		Logits: floats(&s.logits, r.Experts), Scores: floats(&s.scores, r.Experts),
		Experts: matrix(d.borrow(&s.experts, plugin.Int32, x.Rows, r.TopK)), Weights: floats(&s.weights, r.TopK),
	}
	d.stream.Cast(wide, matrix(x))
	if r.bias.Addr() == 0 {
		d.stream.Matmul(g.Logits, wide, r.weight)
	} else {
		d.stream.Addmm(g.Logits, wide, r.weight, r.bias)
	}
	switch {
	case r.Scoring == device.Softmax && r.Groups > 1:
		d.stream.SoftmaxGroupGating(g, r.Groups, r.TopGroups, float64(r.Scale))
	case r.Scoring == device.Softmax:
		d.stream.SoftmaxGating(g, r.Normalize)
		if r.Scale != 1 {
			scaled := floats(&s.scaled, r.TopK)
			d.stream.Scale(scaled, g.Weights, r.Scale)
			return g.Experts, scaled
		}
	case r.Normalize:
		d.stream.SigmoidGating(g, r.correctionBias, r.Groups, r.TopGroups, float64(r.Scale), normalizingEps)
	default:
		d.stream.SigmoidGating(g, r.correctionBias, r.Groups, r.TopGroups, float64(r.Scale)*absorbingEps, absorbingEps)
	}
	return g.Experts, g.Weights
}
