package host

import (
	"slices"
	"strings"
	"unicode"

	"github.com/belay-engine/belay/host/internal/budget"
	"github.com/belay-engine/belay/host/internal/matcher"
	"github.com/belay-engine/belay/plugin"
)

// badWordsField is the name of [Params.BadWords] in a [RequestError].
const badWordsField = "bad_words"

// encodeBadWords sets c.badTokens. The requests of a call mostly have the same
// words, which are then tokenized and counted once.
func (c *call) encodeBadWords(turn *budget.Turn, words []string) error {
	if slices.Equal(words, c.badWords) {
		return nil
	}
	e := c.engine
	if len(words) > 0 && !e.info.Platform.Has(plugin.GrammarMasks) {
		return badRequest(badWordsField, "bad_words needs the capability %s, which the %s platform lacks", plugin.GrammarMasks, e.info.Platform.Name)
	}
	size := 0
	for _, word := range words {
		size += 2*len(word) + 1
	}
	if err := turn.Lengthen(c.stream.work, budget.TextCost(size), int64(size)); err != nil {
		return err
	}
	c.badWords, c.badTokens = words, matcher.BadWords{}
	for _, word := range words {
		word = strings.TrimLeftFunc(word, unicode.IsSpace)
		bare, spaced := e.text.tokenizer.Encode(word, false), e.text.tokenizer.Encode(" "+word, false)
		if len(bare) == 0 {
			return badRequest(badWordsField, "bad_words has an entry that is empty or only white space")
		}
		if err := e.checkTokens(badWordsField, slices.Concat(bare, spaced)); err != nil {
			return err
		}
		c.badTokens.Add(bare)
		c.badTokens.Add(spaced)
	}
	return c.stream.account.Hold(c.badTokens.Bytes(), "its bad words")
}
