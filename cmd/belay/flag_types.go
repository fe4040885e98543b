package main

import (
	"bytes"
	"encoding/json"
	"fmt"
	"math"
	"strconv"
	"strings"
	"time"
)

// size is a positive whole number, with vLLM's suffixes: k, m, g and t are
// powers of 1000, and K, M, G and T of 1024. "auto" leaves it at zero.
type size int64

func (s *size) UnmarshalText(text []byte) error {
	digits, unit := string(text), 1.0
	if digits == "auto" {
		*s = 0
		return nil
	}
	if last := len(digits) - 1; last > 0 {
		if i := strings.IndexByte("kmgt", digits[last]); i >= 0 {
			digits, unit = digits[:last], math.Pow(1000, float64(i+1))
		} else if i := strings.IndexByte("KMGT", digits[last]); i >= 0 {
			digits, unit = digits[:last], math.Pow(1024, float64(i+1))
		}
	}
	number, err := strconv.ParseFloat(digits, 64)
	value := math.Round(number * unit)
	if err != nil || !(value >= 1 && value <= 1<<53) || unit == 1 && value != number {
		return fmt.Errorf("expected a whole number above 0, such as 4096, 32k or 4G, but got %q", text)
	}
	*s = size(value)
	return nil
}

// contextLength is a size for which vLLM's -1 also means "auto".
type contextLength size

func (c *contextLength) UnmarshalText(text []byte) error {
	if string(text) == "-1" {
		text = []byte("auto")
	}
	return (*size)(c).UnmarshalText(text)
}

// duration is a positive time, such as "90s" or "2m", or a number of seconds.
type duration time.Duration

func (d *duration) UnmarshalText(text []byte) error {
	var value wait
	if value.UnmarshalText(text) != nil || value == 0 {
		return fmt.Errorf("expected a time above 0, such as 30s or 2m, but got %q", text)
	}
	*d = duration(value)
	return nil
}

// wait is a duration that may be 0.
type wait time.Duration

func (w *wait) UnmarshalText(text []byte) error {
	value, err := time.ParseDuration(string(text))
	if err != nil {
		value, err = time.ParseDuration(string(text) + "s")
	}
	if err != nil || value < 0 {
		return fmt.Errorf("expected a time, such as 0, 30s or 2m, but got %q", text)
	}
	*w = wait(value)
	return nil
}

// nameList is a JSON array of strings, as vLLM's CORS flags take them, or a single one.
type nameList struct{ names []string }

func (l *nameList) UnmarshalText(text []byte) error {
	if !bytes.HasPrefix(bytes.TrimSpace(text), []byte("[")) {
		l.names = []string{string(text)}
	} else if json.Unmarshal(text, &l.names) != nil {
		return fmt.Errorf(`expected a JSON array of strings, such as ["*"], but got %s`, text)
	}
	return nil
}
