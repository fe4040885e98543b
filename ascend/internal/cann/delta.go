//go:build linux && cgo

package cann

// #include "binding.h"
import "C"

// The limits of DeltaRule.
const (
	MaxDeltaHeads    = 256
	MaxDeltaHeadSize = 512
	// MaxDeltaTokens bounds the tokens of one request.
	MaxDeltaTokens = 8
)

// SiLU sets out, which has the type of x, to x times its sigmoid.
func (s *Stream) SiLU(out, x Tensor) {
	s.launch("aclnnSilu", func() C.cann_result { return C.cann_silu(s.c, out.c, x.c) })
}

// Exp sets out to exp(x).
func (s *Stream) Exp(out, x Tensor) {
	s.launch("aclnnExp", func() C.cann_result { return C.cann_exp(s.c, out.c, x.c) })
}

// Softplus sets out to log(1 + exp(x)).
func (s *Stream) Softplus(out, x Tensor) {
	s.launch("aclnnSoftplus", func() C.cann_result { return C.cann_softplus(s.c, out.c, x.c) })
}

// DeltaTokens holds T tokens for a gated delta rule, in bfloat16.
type DeltaTokens struct {
	// Queries and Keys are [T,Nk,Dk] with heads of unit length. Values is [T,Nv,Dv].
	Queries, Keys, Values Tensor
	// Beta and LogDecay are [T,Nv], and the latter is float32.
	Beta, LogDecay Tensor
}

// DeltaRule runs B requests, whose lengths are an int32 [B], token by token. It writes
// the state after each token to the block of states [S,Nv,Dv,Dk] that the int32 slots
// [T] gives, and a request starts from the block of its first token. S is at least T.
// out [T,Nv,Dv] gets each state times the query, times scale.
func (s *Stream) DeltaRule(out Tensor, t DeltaTokens, states, lengths, slots Tensor, scale float32) {
	tokens := C.cann_delta_tokens{queries: t.Queries.c, keys: t.Keys.c, values: t.Values.c, beta: t.Beta.c, log_decay: t.LogDecay.c}
	s.launch("aclnnRecurrentGatedDeltaRule", func() C.cann_result {
		return C.cann_delta_rule(s.c, out.c, tokens, states.c, lengths.c, slots.c, C.float(scale))
	})
}
