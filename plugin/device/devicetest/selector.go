package devicetest

import (
	"errors"
	"math"
	"slices"

	"github.com/belay-engine/belay/plugin/device"
)

// vocabSize is as large as a real vocabulary, for which a device may have other kernels.
const vocabSize = 49_152

func selectorChecks() []check {
	return []check{
		{"Select, first of equals", 0, checkBest},
		{"Select, the likeliest", 0, checkLikeliest},
		{"Select, LogSum in float32", 0, checkLogSum},
		{"Select, LogSum of NaN and +Inf", 0, checkNotFinite},
	}
}

// selectFrom returns the device's selection from one row, or none after an error.
func (t *trial) selectFrom(logits []float32, want device.Want) []device.Selection {
	row := t.whole(len(logits), logits)
	if t.result.Err != nil {
		return nil
	}
	selected, err := t.Device.(device.Selector).Select(row, []device.Want{want})
	if err == nil && len(selected) != 1 {
		err = errors.New("one row needs one selection")
	}
	if !t.ok(err) {
		return nil
	}
	return selected
}

func checkBest(t *trial) {
	logits := t.random(vocabSize)
	logits[1234], logits[1235], logits[40_000] = 9, 9, 9
	for _, s := range t.selectFrom(logits, device.Want{Kind: device.WantBest}) {
		if !slices.Equal(s.Tokens, []int32{1234}) {
			t.ok(errors.New("the token is not the first with the highest logit"))
		}
	}
}

func checkLikeliest(t *trial) {
	logits := t.random(vocabSize)
	for _, s := range t.selectFrom(logits, device.Want{Kind: device.WantLikeliest, Temperature: 1}) {
		t.compare(slices.Sorted(slices.Values(logits))[max(vocabSize-len(s.Tokens), 0):], slices.Sorted(slices.Values(s.Logits)))
		for i, token := range s.Tokens {
			if t.result.Err == nil && (token < 0 || token >= vocabSize || logits[token] != s.Logits[i] || slices.Index(s.Tokens, token) != i) {
				t.ok(errors.New("the tokens are not those of the logits"))
			}
		}
	}
}

func checkLogSum(t *trial) {
	const temperature = 0.7
	t.result.Bound = 0x1p-16 // The sum is in float32, whatever the device's type.
	logits, sum := t.random(vocabSize), 0.0
	for _, logit := range logits {
		sum += math.Exp(float64(logit) / temperature)
	}
	for _, s := range t.selectFrom(logits, device.Want{Kind: device.WantLikeliest, Temperature: temperature}) {
		t.compare([]float32{float32(math.Log(sum))}, []float32{s.LogSum})
	}
}

func checkNotFinite(t *trial) {
	for _, bad := range []float64{math.NaN(), math.Inf(1)} {
		logits := t.random(vocabSize)
		logits[777] = float32(bad)
		for _, want := range []device.Want{{Kind: device.WantBest}, {Kind: device.WantLikeliest, Temperature: 1}} {
			for _, s := range t.selectFrom(logits, want) {
				if math.Abs(float64(s.LogSum)) <= math.MaxFloat32 {
					t.ok(errors.New("the sum is finite, so a model that overflows would go unnoticed"))
				}
			}
		}
	}
}
