//go:build linux && cgo

package cann

// #include "binding.h"
import "C"

// The limits of the operators for latent attention. Below, B sequences have T tokens
// in all, each with N heads.
const (
	// LatentSize, LatentRoPESize and IndexSize are the only widths that the caches can have.
	LatentSize     = 512
	LatentRoPESize = 64
	IndexSize      = 128

	// MaxLatentHeads bounds N, which is a power of two.
	MaxLatentHeads = 128
	// EarlyLatentQueries bounds a sequence's tokens in the LatentAttention of early CANN 8.5.
	EarlyLatentQueries = 16

	// MaxIndexHeads bounds the heads of Index. CANN 8.5 takes no fewer either.
	MaxIndexHeads = 64
	// MaxChosen bounds the positions that Index chooses for a token.
	MaxChosen = 2048
)

// Latent holds the arguments of causal attention whose keys are a latent followed by a
// rotated key, and whose values are the latents.
type Latent struct {
	// Out and Query are [T,N,LatentSize], and QueryRoPE is [T,N,LatentRoPESize].
	Out, Query, QueryRoPE Tensor
	// Latents and KeyRoPE are the caches: [blocks, block size, their width].
	Latents, KeyRoPE Tensor
	Scale            float64
}

func (a *Latent) c() C.cann_latent {
	return C.cann_latent{
		out: a.Out.c, query: a.Query.c, query_rope: a.QueryRoPE.c, latents: a.Latents.c, key_rope: a.KeyRoPE.c,
		scale: C.double(a.Scale),
	}
}

// LatentAttention attends to every position. The other arguments are as for FusedAttention.
func (s *Stream) LatentAttention(a Latent, blockTable, mask Tensor, queryEnds, kvLens []int64) {
	ends, lens := (*C.int64_t)(&queryEnds[0]), (*C.int64_t)(&kvLens[0])
	s.launch("aclnnFusedInferAttentionScoreV3", func() C.cann_result {
		return C.cann_latent_attention(s.c, a.c(), blockTable.c, mask.c, ends, lens)
	})
}

// HasSparseAttention reports whether the libraries have Index and SparseAttention, as
// the first builds of CANN 8.5 do not.
func (l *Library) HasSparseAttention() bool {
	return l.api.aclnnLightningIndexer != nil && l.api.aclnnSparseFlashAttention != nil
}

// Sequences describes a batch to the sparse operators. It is in device memory, so a
// graph needs no update.
type Sequences struct {
	// QueryEnds and KVLens are int32 [B], and BlockTable is as in [Attention].
	QueryEnds, KVLens, BlockTable Tensor
}

func (b *Sequences) c() C.cann_sequences {
	return C.cann_sequences{query_ends: b.QueryEnds.c, kv_lens: b.KVLens.c, block_table: b.BlockTable.c}
}

// Index sets chosen, an int32 [T,K], to the positions up to each token's own with the
// highest sums over its heads of weight·max(0, query·key), followed by -1 if there are
// fewer than K. query is [T,N,IndexSize], weights [T,N], and keys a cache. The operator
// insists on unused, a [T,K] of query's type.
func (s *Stream) Index(chosen, unused, query, weights, keys Tensor, b Sequences) {
	s.launch("aclnnLightningIndexer", func() C.cann_result {
		return C.cann_indexer(s.c, chosen.c, unused.c, query.c, weights.c, keys.c, b.c())
	})
}

// SparseAttention attends to the positions that Index chose. The operator insists on
// two unused outputs, each a float32 [1,T,N].
func (s *Stream) SparseAttention(a Latent, unusedMax, unusedSum, chosen Tensor, b Sequences) {
	s.launch("aclnnSparseFlashAttention", func() C.cann_result {
		return C.cann_sparse_attention(s.c, a.c(), unusedMax.c, unusedSum.c, chosen.c, b.c())
	})
}
