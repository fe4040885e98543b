package worker

import (
	"fmt"

	"github.com/belay-engine/belay/plugin"
)

// checkBlocks checks the blocks that a step gives a request, after those that it
// holds. Either list may be empty.
func (s *states) checkBlocks(held, given [][]int32, w plugin.Work) error {
	if len(given) > 0 && len(given) != len(s.shape.Groups) {
		return fmt.Errorf("it has blocks for %d cache groups, but the model has %d", len(given), len(s.shape.Groups))
	}
	for i, g := range s.shape.Groups {
		check := s.checkTable
		if g.Kind == plugin.RecurrentState {
			check = s.checkStates
		}
		if err := check(i, blocksOf(held, i), blocksOf(given, i), w); err != nil {
			return fmt.Errorf("cache group %d: %w", i, err)
		}
	}
	return nil
}

func blocksOf(groups [][]int32, i int) []int32 {
	if len(groups) == 0 {
		return nil
	}
	return groups[i]
}

func (s *states) checkTable(group int, held, given []int32, w plugin.Work) error {
	for i, id := range given {
		if id != plugin.NoBlock || len(held)+i >= s.shape.FirstBlockRead(group, w.NumComputed) {
			if err := s.checkID(group, id); err != nil {
				return err
			}
		}
	}
	count, length := len(held)+len(given), w.NumComputed+w.NumScheduled
	if need := s.shape.BlocksFor(length); count < need {
		return fmt.Errorf("it has %d blocks, but %d tokens need %d", count, length, need)
	}
	if most := s.shape.BlocksFor(s.bounds.maxModelLen); count > most {
		return fmt.Errorf("it has %d blocks, but --max-model-len %d needs only %d", count, s.bounds.maxModelLen, most)
	}
	return nil
}

func (s *states) checkStates(group int, _, given []int32, w plugin.Work) error {
	switch {
	case len(given) != 2+len(w.Drafts):
		return fmt.Errorf("it has %d blocks, but needs one to read, one to write, and one for each of %d drafts", len(given), len(w.Drafts))
	case w.NumComputed == 0 && given[0] != plugin.NoBlock:
		return fmt.Errorf("it reads a state from block %d, but has none at position 0", given[0])
	case w.NumComputed == 0:
		given = given[1:]
	}
	for _, id := range given {
		if err := s.checkID(group, id); err != nil {
			return err
		}
	}
	return nil
}

func (s *states) checkID(group int, id int32) error {
	if id < 0 || int(id) >= s.bounds.numBlocks[group] {
		return fmt.Errorf("block %d is outside the pool of %d", id, s.bounds.numBlocks[group])
	}
	return nil
}

// checkBlocksRead keeps a step within [plugin.Limits].
func (s *states) checkBlocksRead(step *plugin.Step) error {
	for group, most := range s.bounds.maxBlocksPerStep {
		if most == 0 {
			continue
		}
		blocks := 0
		for _, w := range step.Scheduled() {
			blocks += s.shape.BlocksFor(w.NumComputed+w.NumScheduled) - s.shape.FirstBlockRead(group, w.NumComputed)
		}
		if blocks > most {
			return fmt.Errorf("its requests read %d blocks in sum, but MaxBlocksPerStep is %d", blocks, most)
		}
	}
	return nil
}
