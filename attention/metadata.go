package attention

import "github.com/belay-engine/belay/plugin/device"

// PaddingSlot is the slot of a token whose keys and values must not be stored.
const PaddingSlot = -1

// CommonMetadata describes one step to the backend of one cache group.
//
// Real requests come first. Padding requests follow them, each with one token
// at position 0, a [PaddingSlot], a sequence length of 0 and a table row of
// zeros; their results are dropped. A dummy step has padding only.
type CommonMetadata struct {
	State State

	// NumReqs counts the requests with padding, NumActualReqs without.
	NumReqs, NumActualReqs int
	// NumInputTokens counts the tokens with padding, NumActualTokens without.
	NumInputTokens, NumActualTokens int
	// MaxQueryLen is the most tokens that one request has in the step.
	MaxQueryLen int
	// MaxSeqLen is the largest of SeqLens.
	MaxSeqLen int
	// Width is 0, except in a step that an executor has asked to have uniform. Every request
	// then has so many tokens, of which those before its own are padding. A padding request
	// has so many too. Padding counts in QueryStartLoc and MaxQueryLen, and not in SeqLens.
	Width int

	// QueryStartLoc has NumReqs+1 entries: request i has the step's tokens
	// QueryStartLoc[i] to QueryStartLoc[i+1]-1.
	QueryStartLoc []int32
	// SeqLens holds each request's length, the step's tokens included.
	SeqLens []int32
	// NumComputed holds each request's length before the step.
	NumComputed []int32
	// IsPrefilling marks each request whose step begins within its prompt.
	IsPrefilling []bool

	// Positions holds each token's position in its request.
	Positions []int32
	// SlotMapping holds each token's place in the cache: its block's id times
	// BlockSize, plus its position modulo BlockSize. For a [DeltaBackend] it is the
	// block that gets the state after the token. There only a request's last token
	// before any drafts has one, and so does each draft.
	SlotMapping []int32
	// InitialStates is for a [DeltaBackend], which has no block table. It holds the
	// block with each request's state before the step, or [PaddingSlot] for a state of
	// zeros. The request's first slot may be that block, and no other slot of the step is.
	InitialStates []int32

	// BlockSize is the kernel block size, which BlockTable's ids are in.
	BlockSize int
	// BlockTable has NumReqs rows of BlockTableStride block ids. Entries past
	// a request's length or before its window are valid ids, and mean nothing.
	BlockTable       []int32
	BlockTableStride int

	// Device holds the copies that the batch adapter made, if the backend
	// needs any.
	Device DeviceMetadata
}

// DeviceMetadata holds a step's attention inputs in device memory, in the form
// that a platform's batch adapter and attention backend agree on.
type DeviceMetadata struct {
	SlotMapping, BlockTable device.Tensor
}

// FirstToken returns where request i's own tokens start, after any padding before them.
func (m *CommonMetadata) FirstToken(i int) int {
	if m.Width == 0 || i >= m.NumActualReqs {
		return int(m.QueryStartLoc[i])
	}
	return int(m.QueryStartLoc[i+1] - (m.SeqLens[i] - m.NumComputed[i]))
}

// Blocks returns the table row of request i.
func (m *CommonMetadata) Blocks(i int) []int32 {
	return m.BlockTable[i*m.BlockTableStride : (i+1)*m.BlockTableStride]
}
