package attention

import "strconv"

// State classifies a step, so that a backend can choose an operator for it.
// Every state gives the same mathematical result.
type State int

// The five states; see [Classify].
const (
	PrefillNoCache State = iota
	PrefillCacheHit
	DecodeOnly
	ChunkedPrefill
	SpecDecoding
)

// String returns the constant's name.
func (s State) String() string {
	names := [...]string{"PrefillNoCache", "PrefillCacheHit", "DecodeOnly", "ChunkedPrefill", "SpecDecoding"}
	if s < 0 || int(s) >= len(names) {
		return "State(" + strconv.Itoa(int(s)) + ")"
	}
	return names[s]
}

// Row is what [Classify] needs to know of one request in a step.
type Row struct {
	// Computed counts its tokens in the cache, Scheduled those in the step,
	// and Drafts how many of the latter are drafts.
	Computed, Scheduled, Drafts int
}

// Classify returns a step's state: the first of these that holds.
//
//  1. PrefillNoCache: no request has a token in the cache.
//  2. DecodeOnly: every request has one token, even if that ends a prompt.
//  3. SpecDecoding: every request has one token besides its drafts.
//  4. ChunkedPrefill: chunked prefill is on.
//  5. PrefillCacheHit.
func Classify(rows []Row, chunkedPrefill bool) State {
	noCache, decode, speculative := true, true, true
	for _, r := range rows {
		noCache = noCache && r.Computed == 0
		decode = decode && r.Scheduled == 1
		speculative = speculative && r.Scheduled-r.Drafts == 1
	}
	switch {
	case noCache:
		return PrefillNoCache
	case decode:
		return DecodeOnly
	case speculative:
		return SpecDecoding
	case chunkedPrefill:
		return ChunkedPrefill
	}
	return PrefillCacheHit
}
