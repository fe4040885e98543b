package nn

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/belay-engine/belay/plugin/device"
	"github.com/belay-engine/belay/worker/internal/program"
	"github.com/belay-engine/belay/worker/nn/rope"
)

func TestCutTakesRowsAndColumnsAndPadsWithZeros(t *testing.T) {
	matrix := []byte("aAbBcC" + "dDeEfF" + "gGhHiI")
	assert.Equal(t, "dDeEfF", string(cut(matrix, 2, span(1, 1, 3), whole(3))))
	assert.Equal(t, "bBcCeEfFhHiI", string(cut(matrix, 2, whole(3), span(1, 2, 3))))
	assert.Equal(t, "gGhHiI\x00\x00\x00\x00\x00\x00", string(cut(matrix, 2, span(2, 2, 3), whole(3))))
	assert.Equal(t, "gGhHiI", string(cut(matrix, 2, span(1, 1, 2).within(1, 3), whole(3))))
}

func TestSharesCoverUnevenSizesAndRepeatWhatIsTooFew(t *testing.T) {
	for n, want := range map[int][4][2]int{
		7: {{0, 1}, {1, 2}, {3, 2}, {5, 2}},
		2: {{0, 1}, {0, 1}, {1, 1}, {1, 1}},
	} {
		for rank := range want {
			first, count := share(device.Place{Rank: rank, Size: 4}, n)
			assert.Equal(t, want[rank], [2]int{first, count})
		}
	}
}

func TestHeadsAreReorderedForPartialRoPEAndPadded(t *testing.T) {
	// The digits are rotated: 1 pairs with 3, and 2 with 4.
	stored := []byte("1234ab" + "5678cd")
	for padded, want := range map[int][2]string{
		6: {"12a34b56c78d", "1234ab5678cd"},
		8: {"12a\x0034b\x0056c\x0078d\x00", "1234ab\x00\x005678cd\x00\x00"},
	} {
		h := newModel(program.Layout{}).heads(2, 6)
		assert.Equal(t, want[0], string(pick(stored, h.rotary(&rope.Embedding{Size: 4}, padded).axis(), 1)))
		assert.Equal(t, want[1], string(pick(stored, h.padded(padded).axis(), 1)))
	}
}

func TestInterleavedPairsOfAPartOfEachHeadBecomeHalves(t *testing.T) {
	// 1 pairs with 2, and 3 with 4.
	h := newModel(program.Layout{Place: device.Place{Rank: 1, Size: 2}}).heads(2, 6).part(2, 4).rotary(&rope.Embedding{Size: 4, Interleaved: true}, 4)
	assert.Equal(t, "5768", string(pick([]byte("ab1234"+"cd5678"), h.axis(), 1)))
	assert.Equal(t, "13245768", string(pick([]byte("ab1234"+"cd5678"), h.replicated().axis(), 1)))
}

func TestEachRankUndoesTheZeroPointOfItsOwnColumns(t *testing.T) {
	// With a zero point of 10, a bias of 7 is stored as 7 - 10·(1+2+3-4).
	stored := device.LinearPart{Int8: &device.Int8Weight{
		Rows: 1, Cols: 4, Data: []byte{1, 2, 3, 0xfc}, Scales: []float32{1}, Offsets: []int32{-13}, Input: device.StaticInput{Scale: 1, ZeroPoint: 10},
	}}
	for rank, want := range []int32{7 - 30, 10} {
		own := cutPart(stored, whole(1), span(2*rank, 2, 4))
		shareBias(&own, stored, rank)
		assert.Equal(t, []int32{want}, own.Int8.Offsets)
	}
}
