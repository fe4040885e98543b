//go:build linux && cgo

package ascend

import (
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/belay-engine/belay/plugin"
)

// The keys of --compilation-config, and its graph modes, as vLLM spells them.
const (
	sizesKey     = "cudagraph_capture_sizes"
	maxSizeKey   = "max_cudagraph_capture_size"
	graphModeKey = "cudagraph_mode"

	modeNone       = "NONE"
	modeDecodeOnly = "FULL_DECODE_ONLY"

	defaultMaxGraphSize = 512
)

// graphOptions is the content of --compilation-config.
type graphOptions struct {
	Mode    string `json:"cudagraph_mode,omitzero"`
	Sizes   []int  `json:"cudagraph_capture_sizes,omitzero"`
	MaxSize int    `json:"max_cudagraph_capture_size,omitzero"`
	// ignored gives a reason for each part that has no effect as written.
	ignored []string
}

func parseGraphOptions(text string) (opts graphOptions, err error) {
	if text == "" {
		return opts, nil
	}
	var fields map[string]json.RawMessage
	if err := json.Unmarshal([]byte(text), &fields); err != nil {
		return opts, plugin.Refuse("--compilation-config is not a JSON object: %w", err)
	}
	var unknown []string
	// In this order cudagraph_mode comes before the level, which it beats.
	for _, key := range slices.Sorted(maps.Keys(fields)) {
		value, want := fields[key], ""
		switch {
		case string(value) == "null":
		case key == graphModeKey:
			want = opts.setMode(value)
		case key == "level" || key == "mode":
			want = opts.setLevel(value)
		case key == sizesKey:
			if json.Unmarshal(value, &opts.Sizes) != nil || len(opts.Sizes) > 0 && slices.Min(opts.Sizes) < 1 {
				want = "a list of positive whole numbers"
			}
		case key == maxSizeKey:
			if json.Unmarshal(value, &opts.MaxSize) != nil || opts.MaxSize < 1 {
				want = "a positive whole number, or --enforce-eager"
			}
		default:
			unknown = append(unknown, strconv.Quote(key))
		}
		if want != "" {
			return opts, plugin.Refuse("--compilation-config: %s is %s; use %s", key, strings.Join(strings.Fields(string(value)), " "), want)
		}
	}
	if len(unknown) > 0 {
		opts.ignored = append(opts.ignored, "ascend does not know "+strings.Join(unknown, ", "))
	}
	return opts, nil
}

// setMode takes a graph mode by name or number. If it is neither, it says what is.
func (o *graphOptions) setMode(value json.RawMessage) (want string) {
	switch spelling(value) {
	case modeNone, "0":
		o.Mode = modeNone
	case modeDecodeOnly:
		o.Mode = modeDecodeOnly
	case "PIECEWISE", "1", "FULL", "2", "FULL_AND_PIECEWISE":
		o.Mode = modeDecodeOnly
		o.ignored = append(o.ignored, "ascend captures whole decode steps and nothing else")
	default:
		return fmt.Sprintf("%q or %q", modeDecodeOnly, modeNone)
	}
	return ""
}

// setLevel takes vLLM's compilation level. Nothing is compiled here, so all that
// it decides is that level 0 has no graphs.
func (o *graphOptions) setLevel(value json.RawMessage) (want string) {
	switch spelling(value) {
	case modeNone, "0":
		if o.Mode == "" {
			o.Mode = modeNone
		}
	case "1", "2", "3", "STOCK_TORCH_COMPILE", "DYNAMO_TRACE_ONCE", "VLLM_COMPILE":
	default:
		return "a number from 0 to 3"
	}
	return ""
}

func spelling(value json.RawMessage) string { return strings.ToUpper(strings.Trim(string(value), `"`)) }

// String returns the options that have an effect, as JSON.
func (o graphOptions) String() string {
	text, _ := json.Marshal(o) // It holds only strings and integers.
	return string(text)
}

// graphSizes returns the numbers of requests, of width tokens each, to capture graphs for. They
// rise, and are nil if graphs are off. The options count tokens, as in vLLM. The last size is
// always the most that a step can have, so that every one has a graph.
func graphSizes(cfg plugin.Config, width int) ([]int, error) {
	opts, err := parseGraphOptions(cfg.CompilationConfig)
	last := min(cfg.MaxNumSeqs, cmp.Or(cfg.MaxNumBatchedTokens, maxStepTokens)/width)
	if err != nil || cfg.EnforceEager || opts.Mode == modeNone || last == 0 {
		return nil, err
	}
	sizes, most := opts.Sizes, last
	for i := range sizes {
		sizes[i] = (sizes[i]-1)/width + 1
	}
	if opts.MaxSize > 0 {
		most = min(most, (opts.MaxSize-1)/width+1)
	} else if sizes == nil {
		most = min(most, defaultMaxGraphSize)
	}
	if sizes == nil {
		sizes = defaultGraphSizes(most)
	}
	sizes = slices.DeleteFunc(sizes, func(size int) bool { return size > most })
	slices.Sort(sizes)
	return slices.Compact(append(sizes, last)), nil
}

// defaultGraphSizes returns 1, 2, 4, the multiples of 8 up to 256 and those of
// 16 from there, as far as most, and most itself.
func defaultGraphSizes(most int) []int {
	var sizes []int
	for size := 1; size < most; {
		sizes = append(sizes, size)
		if size < 256 {
			size += min(size, 8)
		} else {
			size += 16
		}
	}
	return append(sizes, most)
}

// mostPadding returns the most padding requests that a step needs to reach one of sizes.
func mostPadding(sizes []int) (most int) {
	previous := 0
	for _, size := range sizes {
		most, previous = max(most, size-previous-1), size
	}
	return most
}
