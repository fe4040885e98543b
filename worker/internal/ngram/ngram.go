// Package ngram drafts a sequence's next tokens by prompt lookup: it proposes
// what followed an earlier occurrence of its last tokens.
package ngram

const (
	// maxCandidates bounds the earlier occurrences that one lookup compares.
	maxCandidates = 32
	// initialTrust is a new sequence's assumed chance that a draft token is right.
	initialTrust = 0.4
	// learningRate is the weight of the latest outcome in that chance.
	learningRate = 0.25
)

// Drafter proposes tokens for one sequence. It computes a guess after every step,
// and tracks how often its guesses are right even when they are not proposed. It
// thus stops proposing while they are mostly wrong, and resumes when they improve.
type Drafter struct {
	minMatch, maxMatch int

	// latest maps the hash of minMatch tokens to the end of their last
	// occurrence, and earlier maps an end to the one before it, or to 0.
	latest  map[uint64]int32
	earlier []int32

	guess   []int32 // of the tokens from position guessAt on
	guessAt int
	trust   float64
}

// New returns a drafter that wants a match of at least minMatch tokens, which is
// positive, and prefers longer ones up to maxMatch.
func New(minMatch, maxMatch int) *Drafter {
	return &Drafter{minMatch: minMatch, maxMatch: maxMatch, latest: map[uint64]int32{}, trust: initialTrust}
}

// Propose returns at most limit tokens to follow tokens, valid until the next
// call: those whose chance of being accepted is at least breakEven.
func (d *Drafter) Propose(tokens []int32, limit int, breakEven float64) []int32 {
	d.score(tokens)
	d.guess, d.guessAt = d.guess[:0], len(tokens)
	from := d.lookUp(tokens)
	if from == 0 {
		return nil
	}
	for i := range limit {
		// A match close to the end is a repetition, and the guess continues it.
		if from+i < len(tokens) {
			d.guess = append(d.guess, tokens[from+i])
		} else {
			d.guess = append(d.guess, d.guess[from+i-len(tokens)])
		}
	}
	n := 0
	for chance := d.trust; n < limit && chance >= breakEven; chance *= d.trust {
		n++
	}
	return d.guess[:n]
}

// score compares the last guess with the tokens that came.
func (d *Drafter) score(tokens []int32) {
	for i, guess := range d.guess {
		if d.guessAt+i >= len(tokens) {
			return
		}
		d.trust *= 1 - learningRate
		if guess != tokens[d.guessAt+i] {
			return
		}
		d.trust += learningRate
	}
}

// lookUp returns the end of the longest earlier match of the last tokens, the
// latest among equals, or 0 if there is none.
func (d *Drafter) lookUp(tokens []int32) int {
	if len(tokens) <= d.minMatch {
		return 0
	}
	if len(d.earlier) > len(tokens) { // The sequence was cut short.
		d.earlier = d.earlier[:0]
		clear(d.latest)
	}
	for end := len(d.earlier); end < len(tokens); end++ {
		var previous int32
		if end >= d.minMatch {
			key := hash(tokens[end-d.minMatch : end])
			previous, d.latest[key] = d.latest[key], int32(end)
		}
		d.earlier = append(d.earlier, previous)
	}

	best, bestLen := 0, d.minMatch-1
	end := int(d.latest[hash(tokens[len(tokens)-d.minMatch:])])
	for tried := 0; end > 0 && tried < maxCandidates && bestLen < d.maxMatch; tried++ {
		n := 0
		for n < min(end, d.maxMatch) && tokens[end-1-n] == tokens[len(tokens)-1-n] {
			n++
		}
		if n > bestLen {
			best, bestLen = end, n
		}
		end = int(d.earlier[end])
	}
	return best
}

// hash is FNV-1a by token. A collision costs only a comparison.
func hash(tokens []int32) uint64 {
	h := uint64(14695981039346656037)
	for _, token := range tokens {
		h = (h ^ uint64(token)) * 1099511628211
	}
	return h
}
