package main

import (
	"fmt"
	"time"

	"github.com/belay-engine/belay/host"
)

// meter measures the rate at which a call's tokens arrive.
type meter struct {
	device             string
	start, first, last time.Time
	started            map[int]bool
	prompt, output     int
}

func startMeter(info host.Info) *meter {
	device := info.Platform.Name
	if info.Platform.Devices[0].Simulated {
		device += " (simulated: this is not the hardware's speed)"
	}
	return &meter{device: device, start: time.Now(), started: map[int]bool{}}
}

func (m *meter) add(piece host.Output) {
	m.last = time.Now()
	if m.first.IsZero() {
		m.first = m.last
	}
	if !m.started[piece.Index] {
		m.started[piece.Index] = true
		m.prompt += len(piece.PromptTokens)
	}
	m.output += len(piece.Tokens)
}

// String gives a lone sample's rate from its first token on. With several,
// prefill and decode overlap, so the rate is over the whole call.
func (m *meter) String() string {
	tokens, since := m.output, m.start
	if len(m.started) == 1 && m.output > 1 {
		tokens, since = m.output-1, m.first
	}
	return fmt.Sprintf("%d prompt tokens, first token in %.2f s; %d generated at %.1f tokens/s on %s",
		m.prompt, m.first.Sub(m.start).Seconds(), m.output, float64(tokens)/max(m.last.Sub(since), time.Microsecond).Seconds(), m.device)
}
