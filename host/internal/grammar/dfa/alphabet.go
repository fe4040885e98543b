package dfa

import (
	"encoding/binary"
	"regexp/syntax"
	"slices"
	"unicode"
)

// alphabet groups the characters that a program cannot tell apart into classes.
type alphabet struct {
	spans    []Edge    // all scalar values in rising order; To is the class
	classes  [][]int32 // by program counter, the classes that the instruction reads
	context  []rune    // by class, a character that assertions treat alike
	contexts []rune    // the distinct values of context
}

// charset identifies an instruction's characters. The copies of a repeat share their slice.
type charset struct {
	first *rune
	len   int
}

func newAlphabet(budget *Budget, prog *syntax.Prog) (*alphabet, error) {
	a := &alphabet{classes: make([][]int32, len(prog.Inst)), contexts: []rune{' '}}
	cuts := []rune{0, surrogateLo, surrogateHi + 1, unicode.MaxRune + 1}
	index := map[charset]int{}
	var sets [][]rune
	for _, inst := range prog.Inst {
		const byNeighbour = ^(syntax.EmptyBeginText | syntax.EmptyEndText)
		if inst.Op == syntax.InstEmptyWidth && syntax.EmptyOp(inst.Arg)&byNeighbour != 0 {
			a.contexts = []rune{' ', 'a', '\n'}
		}
		if len(inst.Rune) == 0 {
			continue
		}
		key := charset{&inst.Rune[0], len(inst.Rune)}
		if _, ok := index[key]; ok {
			continue
		}
		index[key] = len(sets)
		set := ranges(inst)
		if err := budget.Spend(edgeCost * len(set)); err != nil {
			return nil, err
		}
		sets = append(sets, set)
		for i := 0; i < len(set); i += 2 {
			cuts = append(cuts, set[i], set[i+1]+1)
		}
	}
	if len(a.contexts) > 1 {
		cuts = append(cuts, '\n', '\n'+1, '0', '9'+1, 'A', 'Z'+1, '_', '_'+1, 'a', 'z'+1)
	}
	slices.Sort(cuts)
	bySet, err := a.classify(budget, slices.Compact(cuts), sets)
	if err != nil {
		return nil, err
	}
	for pc, inst := range prog.Inst {
		if len(inst.Rune) > 0 {
			a.classes[pc] = bySet[index[charset{&inst.Rune[0], len(inst.Rune)}]]
		}
	}
	return a, nil
}

// classify gives a class to each span between two cuts, and returns the classes of each set.
func (a *alphabet) classify(budget *Budget, cuts []rune, sets [][]rune) ([][]int32, error) {
	members := make([][]byte, len(cuts)) // by span, the sets that hold it
	for id, set := range sets {
		for i := 0; i < len(set); i += 2 {
			from, _ := slices.BinarySearch(cuts, set[i])
			to, _ := slices.BinarySearch(cuts, set[i+1]+1)
			if err := budget.Spend(to - from); err != nil {
				return nil, err
			}
			for span := from; span < to; span++ {
				members[span] = binary.LittleEndian.AppendUint32(members[span], uint32(id))
			}
		}
	}
	bySet := make([][]int32, len(sets))
	classes := map[string]int32{}
	for span, lo := range cuts[:len(cuts)-1] {
		if lo >= surrogateLo && lo <= surrogateHi {
			continue
		}
		context := a.contextOf(lo)
		signature := string(context) + string(members[span])
		class, ok := classes[signature]
		if !ok {
			class = int32(len(a.context))
			classes[signature] = class
			a.context = append(a.context, context)
			for ids := members[span]; len(ids) > 0; ids = ids[4:] {
				id := binary.LittleEndian.Uint32(ids)
				bySet[id] = append(bySet[id], class)
			}
		}
		a.spans = append(a.spans, Edge{lo, cuts[span+1] - 1, class})
	}
	return bySet, nil
}

func (a *alphabet) contextOf(r rune) rune {
	switch {
	case len(a.contexts) == 1:
	case r == '\n':
		return r
	case syntax.IsWordChar(r):
		return 'a'
	}
	return ' '
}

// ranges returns the characters that inst reads, as pairs of inclusive bounds.
func ranges(inst syntax.Inst) []rune {
	if len(inst.Rune) > 1 {
		return inst.Rune
	}
	r := inst.Rune[0]
	set := []rune{r, r}
	if syntax.Flags(inst.Arg)&syntax.FoldCase != 0 {
		for other := unicode.SimpleFold(r); other != r; other = unicode.SimpleFold(other) {
			set = append(set, other, other)
		}
	}
	return set
}
