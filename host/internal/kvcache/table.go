package kvcache

import (
	"crypto/sha256"
	"encoding/binary"
)

// hash identifies a block's contents: its tokens, all the tokens before them
// and the sequence's extra key. It is cryptographic because a collision would
// hand one user's context to another.
type hash [sha256.Size]byte

// Table is the list of one sequence's blocks. The zero value is empty. Every
// call that takes a table and tokens must pass a prefix of the same sequence.
type Table struct {
	// ExtraKey is whatever besides its tokens sets the sequence's KV apart.
	// Sequences share blocks only if their keys are equal.
	ExtraKey string

	blocks    []int32
	published int    // leading blocks that the prefix cache has been offered
	hashes    []hash // of the leading full blocks; they outlive a Release
}

// Blocks returns the ids in order. The caller must not change them.
func (t *Table) Blocks() []int32 { return t.blocks }

// hash returns the hash of block i, whose predecessors have been asked for.
func (t *Table) hash(i int, tokens []int32, blockSize int) hash {
	if i < len(t.hashes) {
		return t.hashes[i]
	}
	var parent hash
	if i == 0 {
		// The tag keeps a key from posing as the input of a block's hash.
		parent = sha256.Sum256([]byte("key:" + t.ExtraKey))
	} else {
		parent = t.hashes[i-1]
	}
	input := append(make([]byte, 0, 1024), "blk:"...)
	input = append(input, parent[:]...)
	for _, token := range tokens[i*blockSize : (i+1)*blockSize] {
		input = binary.LittleEndian.AppendUint32(input, uint32(token))
	}
	t.hashes = append(t.hashes, sha256.Sum256(input))
	return t.hashes[i]
}
