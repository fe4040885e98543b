package schema

import (
	"cmp"
	"fmt"
	"math/big"
	"strings"

	"github.com/belay-engine/belay/host/internal/grammar/dfa"
)

const (
	wholeDigits    = 19 // as in an int64
	fractionDigits = 20
	// floatDigits is how many digits a float64 keeps apart. With more, a number just inside an
	// exclusive bound could round to the bound.
	floatDigits = 15
	maxModulus  = 1000
)

// decimal spells r, which came from JSON and so has a finite expansion.
func decimal(r *big.Rat) string {
	digits, _ := r.FloatPrec()
	return r.FloatString(digits)
}

func (b *builder) bare(description string, build func() (*dfa.DFA, error)) (Union, error) {
	return b.shared(description, func() (Shape, error) {
		d, err := build()
		return Shape{Kind: Bare, Max: Unbounded, Text: dfa.Unmeasured(d)}, err
	})
}

func (b *builder) literals(spellings []string) (Union, error) {
	return b.bare(fmt.Sprint("literals", spellings), func() (*dfa.DFA, error) { return dfa.Literals(b.budget, spellings...) })
}

// words returns the shape of null, true and false.
func (b *builder) words(r *rules) (Union, error) {
	all := *r
	if all.enum == nil {
		all.enum = keep([]scalar{{null, "null"}, {boolean, "true"}, {boolean, "false"}}, r.unlisted, false)
	}
	return b.literals(all.listed(null | boolean))
}

func (b *builder) numbers(r *rules) (Union, error) {
	if r.types&number == 0 {
		return nil, nil
	}
	step, err := b.commonMultiple(r.multiples)
	if err != nil {
		return nil, err
	}
	if r.enum != nil {
		return b.listedNumbers(r, step)
	}
	unlisted := spellings(r.unlisted, number)
	if r.types&number == number && r.lower.at == nil && r.upper.at == nil && step == nil && unlisted == nil {
		expr := fmt.Sprintf(`-?(0|[1-9]\d{0,%d})(\.\d{1,%d})?([eE][+-]?\d\d?)?`, wholeDigits-1, fractionDigits)
		return b.bare("number", func() (*dfa.DFA, error) { return dfa.Regex(b.budget, expr) })
	}
	n, err := newNumberRange(r, step)
	if err != nil {
		return nil, err
	}
	return b.bare(fmt.Sprint("range", *n, unlisted), func() (*dfa.DFA, error) {
		d, err := dfa.Build(b.budget, numeral{}, n.visit)
		if err != nil || unlisted == nil {
			return d, err
		}
		var padded []string
		for _, spelling := range unlisted {
			if padded = append(padded, spelling); !strings.Contains(spelling, ".") {
				spelling += "."
			}
			for zeros := range n.maxFraction {
				padded = append(padded, spelling+strings.Repeat("0", zeros+1))
			}
			if err := b.budget.Spend(n.maxFraction * (len(spelling) + n.maxFraction)); err != nil {
				return nil, err
			}
		}
		excepted, err := dfa.Literals(b.budget, padded...)
		if err != nil {
			return nil, err
		}
		return dfa.Subtract(b.budget, d, excepted)
	})
}

func (b *builder) listedNumbers(r *rules, step *big.Rat) (Union, error) {
	var spellings []string
	for _, spelling := range r.listed(number) {
		if err := b.budget.Spend(16 + len(spelling)); err != nil {
			return nil, err
		}
		n, _ := new(big.Rat).SetString(spelling)
		if r.lower.holds(n, above) && r.upper.holds(n, below) && (step == nil || n.Quo(n, step).IsInt()) {
			spellings = append(spellings, spelling)
		}
	}
	return b.literals(spellings)
}

// commonMultiple returns the least common multiple of multipleOf's values, or nil for none.
func (b *builder) commonMultiple(multiples []*value) (step *big.Rat, err error) {
	for _, v := range multiples {
		m, err := v.number()
		if err != nil {
			return nil, err
		}
		if m.Sign() <= 0 {
			return nil, v.errorf("must be above 0")
		}
		if step != nil {
			m.Mul(m, new(big.Rat).SetInt(new(big.Rat).Quo(step, m).Num()))
		}
		step = m
		if err := b.budget.Spend(64 + step.Num().BitLen() + step.Denom().BitLen()); err != nil {
			return nil, err
		}
	}
	return step, nil
}

// limit is a bound as digits.
type limit struct {
	set, exclusive, negative bool
	whole, fraction          string
}

// numberRange describes the numerals, without exponent, of the numbers that some rules allow.
type numberRange struct {
	limits                [2]limit // lower and upper
	maxWhole, maxFraction int
	// With a modulus above 1, the number times 10^scale must be a multiple of it.
	modulus, scale int
	// noIntegers asks for a fraction that is not zero.
	noIntegers bool
}

func newNumberRange(r *rules, step *big.Rat) (*numberRange, error) {
	n := &numberRange{maxWhole: wholeDigits, maxFraction: fractionDigits, modulus: 1, noIntegers: r.types&integer == 0}
	if n.noIntegers {
		n.maxWhole, n.maxFraction = floatDigits/2, floatDigits/2+1 // A float64 keeps such a fraction.
	}
	needed := 0
	for i, b := range []bound{r.lower, r.upper} {
		if b.at == nil {
			continue
		}
		digits, negative := strings.CutPrefix(decimal(b.at), "-")
		whole, fraction, _ := strings.Cut(digits, ".")
		n.limits[i] = limit{true, b.exclusive, negative, whole, fraction}
		if needed = max(needed, len(fraction)+1); b.exclusive {
			n.maxFraction = min(n.maxFraction, floatDigits-len(whole))
		}
		if awayFromZero := negative == (i == 1); awayFromZero {
			n.maxWhole = max(n.maxWhole, len(whole)+1)
		}
	}
	if n.maxFraction = max(n.maxFraction, needed); r.types&fraction == 0 {
		n.maxFraction = 0
	}
	if step == nil {
		return n, nil
	}
	digits := decimal(step)
	_, fraction, _ := strings.Cut(digits, ".")
	modulus, _ := new(big.Int).SetString(strings.Replace(digits, ".", "", 1), 10)
	if modulus.Cmp(big.NewInt(maxModulus)) > 0 {
		return nil, r.multiples[0].errorf("is not supported where its digits, without the point, pass %d", maxModulus)
	}
	n.modulus, n.scale, n.maxFraction = int(modulus.Int64()), len(fraction), min(n.maxFraction, len(fraction))
	return n, nil
}

// numeral is what matters about the start of a number.
type numeral struct {
	negative, nonzero, point bool
	fractional               bool   // only where that matters
	digits                   int    // since the start or the point
	order                    [2]int // of those digits against each limit's
	remainder                int
}

func (n *numberRange) visit(s numeral, edge func(lo, hi rune, to numeral)) bool {
	if s == (numeral{}) {
		edge('-', '-', numeral{negative: true})
	}
	if !s.point && s.digits > 0 && n.maxFraction > 0 {
		edge('.', '.', n.afterPoint(s))
	}
	leadingZero := s.digits > 0 && !s.nonzero
	if s.point && s.digits < n.maxFraction || !s.point && s.digits < n.maxWhole && !leadingZero {
		for digit := byte('0'); digit <= '9'; digit++ {
			edge(rune(digit), rune(digit), n.afterDigit(s, digit))
		}
	}
	return s.digits > 0 && n.accepts(s)
}

func (n *numberRange) afterDigit(s numeral, digit byte) numeral {
	for i, l := range n.limits {
		digits, other := l.whole, byte('0')
		if s.point {
			digits = l.fraction
		}
		if s.digits < len(digits) {
			other = digits[s.digits]
		}
		if l.set && s.order[i] == 0 {
			s.order[i] = cmp.Compare(digit, other)
		}
	}
	s.digits++
	s.nonzero = s.nonzero || digit != '0'
	s.fractional = s.fractional || n.noIntegers && s.point && digit != '0'
	s.remainder = (10*s.remainder + int(digit-'0')) % n.modulus
	return s
}

func (n *numberRange) afterPoint(s numeral) numeral {
	for i, l := range n.limits {
		if l.set {
			s.order[i] = cmp.Or(cmp.Compare(s.digits, len(l.whole)), s.order[i])
		}
	}
	s.point, s.digits = true, 0
	return s
}

func (n *numberRange) accepts(s numeral) bool {
	if !s.point {
		s = n.afterPoint(s)
	}
	for i, side := range []int{above, below} {
		l, order := n.limits[i], s.order[i]
		if order == 0 && s.digits < len(l.fraction) {
			order = below
		}
		if s.negative != l.negative {
			order = above
		}
		if s.negative {
			order = -order
		}
		if l.set && !(bound{exclusive: l.exclusive}).allows(order, side) {
			return false
		}
	}
	for range n.scale - s.digits {
		s.remainder = 10 * s.remainder % n.modulus
	}
	return s.remainder == 0 && (s.nonzero || !s.negative) && s.fractional == n.noIntegers
}
