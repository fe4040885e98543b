package nn

import (
	"cmp"
	"slices"

	"github.com/belay-engine/belay/plugin/device"
)

// placeCollectives puts an all-reduce before each operator that needs the whole of
// a partial value. An operator that is linear in its partial inputs takes them as
// they are, so that routed and shared experts have one all-reduce between them.
func placeCollectives(nodes []node) (placed []node) {
	reduced := map[*Value]*Value{}
	for _, n := range nodes {
		for i, v := range n.in {
			n.in[i] = cmp.Or(reduced[v], v)
		}
		if keepsPartial(n) {
			n.out[0].partial = true
			placed = append(placed, n)
			continue
		}
		for i, v := range n.in {
			if v.partial {
				reduced[v] = &Value{cols: v.cols}
				n.in[i], placed = reduced[v], append(placed, node{allReduce{}, []*Value{reduced[v]}, []*Value{v}})
			}
		}
		placed = append(placed, n)
	}
	return placed
}

// keepsPartial reports whether the ranks' results of a node add up to its true result.
func keepsPartial(n node) bool {
	switch n.op.(type) {
	case add:
		return n.in[0].partial && n.in[1].partial
	case scale:
		return n.in[0].partial
	case sigmoidGate:
		return n.in[0].partial && !n.in[1].partial
	}
	return false
}

type allReduce struct{}

func (allReduce) run(s *step, out, in []device.Tensor) { s.rank.AllReduce(out[0], in[0]) }

type allGather struct{}

func (allGather) run(s *step, out, in []device.Tensor) { s.rank.AllGather(out[0], in[0]) }

// fuseNorms makes one AddRMSNorm of each addition that a norm of whole rows follows.
func fuseNorms(nodes []node) (fused []node) {
	for _, n := range nodes {
		if norm, ok := n.op.(*rmsNorm); ok && norm.cols.size() == n.in[0].cols {
			if sum := &fused[len(fused)-1]; sum.op == (add{}) && sum.out[0] == n.in[0] {
				*sum = node{norm, []*Value{n.out[0], sum.out[0]}, []*Value{sum.in[1], sum.in[0]}}
				continue
			}
		}
		fused = append(fused, n)
	}
	return fused
}

// keepRows returns a list that, after the last operator that mixes tokens, goes on
// with only the rows in [program.Batch.Keep].
func keepRows(nodes []node) []node {
	end := 0
	for i, n := range nodes {
		if _, mixes := n.op.(interface{ mixesTokens() }); mixes {
			end = i + 1
		}
	}
	list, kept := slices.Clone(nodes[:end]), map[*Value]*Value{}
	for _, n := range nodes[end:] {
		short := node{op: n.op}
		for _, v := range n.in {
			if kept[v] == nil {
				kept[v] = &Value{cols: v.cols, rows: keptRows}
				list = append(list, node{gather{}, []*Value{kept[v]}, []*Value{v}})
			}
			short.in = append(short.in, kept[v])
		}
		for _, v := range n.out {
			kept[v] = &Value{cols: v.cols, rows: keptRows}
			short.out = append(short.out, kept[v])
		}
		list = append(list, short)
	}
	return list
}

type gather struct{}

func (gather) run(s *step, out, in []device.Tensor) { s.dev.Gather(out[0], in[0], s.Keep) }
