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
		t.expectNotFinite(logits, nil)
	}
}

func isFinite(v float32) bool { return math.Abs(float64(v)) <= math.MaxFloat32 }

func (t *trial) expectNotFinite(logits []float32, a *device.Adjustment) {
	for _, want := range []device.Want{{Kind: device.WantBest, Adjustment: a}, {Kind: device.WantLikeliest, Temperature: 1, Adjustment: a}} {
		for _, s := range t.selectFrom(logits, want) {
			if isFinite(s.LogSum) {
				t.ok(errors.New("the sum is finite, so a model that overflows would go unnoticed"))
			}
		}
	}
}

func adjusterChecks() []check {
	return []check{{"Select, adjusted", 0, checkAdjusted}, {"Select, adjusted and not finite", 0, checkAdjustedNotFinite}}
}

func (t *trial) skipUnlessAdjusts() {
	if !t.Device.(device.Adjuster).Adjusts() {
		t.ok(errSkipped)
	}
}

// checkAdjusted allows only tokens 3 to 7 and the last, so that all of them come back.
func checkAdjusted(t *trial) {
	t.skipUnlessAdjusts()
	t.result.Bound = 0x1p-16
	const last = vocabSize - 1
	logits, allowed := t.random(vocabSize), make([]uint32, vocabSize/32)
	copy(logits[2:], []float32{50, 4, -4, 9, 1, 3})
	logits[last], allowed[0], allowed[last/32] = -1, 0b11111000, 1<<31
	a := &device.Adjustment{Allowed: allowed, Edits: []device.Edit{
		{Token: last, Bias: 6, Repetition: 1.25, Penalty: 0.5}, {Token: 2, Bias: 9, Repetition: 1},
		{Token: 3, Repetition: 2, Penalty: 0.25}, {Token: 4, Repetition: 1.5, Penalty: -1},
		{Token: 5, Bias: float32(math.Inf(-1)), Repetition: 2},
	}}
	want, sum := map[int32]float32{last: 3.5, 7: 3, 3: 1.75, 6: 1, 4: -5}, 0.0
	for _, logit := range want {
		sum += math.Exp(float64(logit) / 2)
	}
	for _, s := range t.selectFrom(logits, device.Want{Kind: device.WantBest, Adjustment: a}) {
		if !slices.Equal(s.Tokens, []int32{last}) || !isFinite(s.LogSum) {
			t.ok(errors.New("the token is not the one with the highest adjusted logit"))
		}
	}
	for _, s := range t.selectFrom(logits, device.Want{Kind: device.WantLikeliest, Temperature: 2, Adjustment: a}) {
		t.compare([]float32{float32(math.Log(sum))}, []float32{s.LogSum})
		for i, token := range s.Tokens {
			if logit, ok := want[token]; ok {
				t.compare([]float32{logit}, s.Logits[i:i+1])
			} else if !math.IsInf(float64(s.Logits[i]), -1) {
				t.ok(errors.New("a barred token has a logit above -Inf"))
			}
		}
	}
}

// checkAdjustedNotFinite has a NaN that the mask hides, and then a mask that allows nothing.
func checkAdjustedNotFinite(t *trial) {
	t.skipUnlessAdjusts()
	for firstWord, logit := range []float32{0, float32(math.NaN())} {
		logits, a := t.random(vocabSize), &device.Adjustment{Allowed: make([]uint32, vocabSize/32)}
		logits[777], a.Allowed[0] = logit, uint32(firstWord)
		t.expectNotFinite(logits, a)
	}
}
