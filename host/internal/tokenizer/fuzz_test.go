package tokenizer

import (
	"encoding/binary"
	"slices"
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/host/internal/stop"
)

func loadFamilies(f *testing.F) (all []*Tokenizer) {
	for _, family := range slices.Concat(families, encoderFamilies) {
		all = append(all, loadFamily(f, family))
	}
	return all
}

func FuzzEncode(f *testing.F) {
	all := loadFamilies(f)
	for i, text := range awkwardTexts(f)[11:60] {
		f.Add(uint8(i), text+"\xff", uint8(i), i%7, i)
	}
	f.Fuzz(func(t *testing.T, which uint8, text string, limit uint8, start, end int) {
		family, tok := slices.Concat(families, encoderFamilies)[int(which)%len(all)], all[int(which)%len(all)]
		opts := EncodeOptions{Literal: []Span{{start, end}}}
		ids, complete := tok.EncodeLimit(text, opts)
		require.True(t, complete)
		if slices.Contains([]string{"gpt2", "llama3", "mistral_tekken"}, family) {
			require.Equal(t, string([]rune(text)), tok.Decode(ids, false), "these lose nothing")
		}

		opts.MaxTokens = int(limit) + 1
		_, complete = tok.EncodeLimit(text, opts)
		require.Equal(t, len(ids) <= opts.MaxTokens, complete)

		ids, _ = tok.EncodeLimit(text, EncodeOptions{Literal: []Span{{0, len(text)}}})
		for _, id := range ids {
			require.True(t, !tok.IsSpecial(id) || slices.Contains([]string{"<unk>", "[UNK]"}, tok.decoder.token(id).piece), "special id %d from literal text", id)
		}
	})
}

func FuzzDetokenizerWithStop(f *testing.F) {
	all := loadFamilies(f)
	for i, tok := range all {
		var data []byte
		for _, id := range tok.Encode("plum 茶🍵\n <END> pear", true) {
			data = binary.LittleEndian.AppendUint16(data, uint16(id))
		}
		f.Add(uint8(i), data, "🍵\n", i%2 == 0)
		f.Add(uint8(i), data[1:], "<END>", i%2 == 1)
	}
	f.Fuzz(func(t *testing.T, which uint8, data []byte, stopText string, skipSpecial bool) {
		tok := all[int(which)%len(all)]
		var ids []int32
		for ; len(data) >= 2; data = data[2:] {
			ids = append(ids, int32(binary.LittleEndian.Uint16(data))%int32(tok.VocabSize()+2))
		}
		want, wantStopped := decodeKeepingSoundCharacters(tok, ids, skipSpecial), false
		if stopText != "" && utf8.ValidString(stopText) {
			want, _, wantStopped = strings.Cut(want, stopText)
		}

		matcher := stop.NewSet([]string{stopText}, false).NewMatcher()
		var got, emit string
		var stopped bool
		for _, chunk := range chunks(tok, nil, ids, skipSpecial) {
			emit, _, stopped = matcher.Add(chunk)
			require.True(t, utf8.ValidString(emit))
			got += emit
		}
		require.Equal(t, want, got+matcher.Flush())
		require.Equal(t, wantStopped, stopped)
	})
}
