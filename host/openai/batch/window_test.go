package batch

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestTheConcurrencyCountsSamples(t *testing.T) {
	// Lines start until they have 512 samples between them.
	for body, want := range map[string]int{
		`{"n":128}`:                       4,
		`{"n":1,"n":128.0}`:               4,
		`{"n":100}`:                       6,
		`{"n":64,"prompt":["a","b"]}`:     4,
		`{"n":32,"prompt":[[1,2],[3,4]]}`: 8,
		`{"n":32,"prompt":[1,2,3,4]}`:     16,
		`{"n":9223372036854775807}`:       1,
		`{"n":-1,"prompt":[]}`:            512,
	} {
		synctest.Test(t, func(t *testing.T) {
			cfg, release := files(t, strings.Repeat(requestLine("a", body), 520)), make(chan struct{})
			handler := &echo{before: func(context.Context, int) int { <-release; return 0 }}
			go func() {
				counts, err := runWith(t.Context(), cfg, handler, Options{Concurrency: 512})
				assert.NoError(t, err)
				assert.Equal(t, 520, counts.Done)
			}()
			synctest.Wait()
			assert.EqualValues(t, want, handler.calls.Load(), body)
			close(release)
			synctest.Wait()
		})
	}
}

// budget answers 429 to a request whose size exceeds its room. Others take about a second.
type budget struct {
	mu       sync.Mutex
	room     int
	admitted []int // the sizes, in order
	refusals int
}

func (b *budget) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	text, _ := io.ReadAll(r.Body)
	var body struct{ Size, I int }
	_ = json.Unmarshal(text, &body)
	b.mu.Lock()
	defer b.mu.Unlock()
	if body.Size > b.room {
		b.refusals++
		w.Header().Set("Retry-After", "1")
		http.Error(w, "no room", http.StatusTooManyRequests)
		return
	}
	b.room -= body.Size
	b.admitted = append(b.admitted, body.Size)
	b.mu.Unlock()
	time.Sleep(time.Second - time.Duration(body.I)*time.Microsecond)
	b.mu.Lock()
	b.room += body.Size
	_, _ = w.Write(text)
}

func sizedLines(count int, size func(i int) int) (input string) {
	for i := range count {
		input += requestLine("a", fmt.Sprintf(`{"i":%d,"size":%d}`, i, size(i)))
	}
	return input
}

func TestALineThatGets429RunsAsSoonAsThereIsRoom(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		input := sizedLines(200, func(int) int { return 1 })
		cfg, handler, start := files(t, input), &budget{room: 10}, time.Now()
		_, err := runWith(t.Context(), cfg, handler, Options{Concurrency: 100})
		require.NoError(t, err)
		assert.LessOrEqual(t, time.Since(start), 21*time.Second, "ten at a time need 20 s on the test's clock")
		assert.Less(t, handler.refusals, 300, "the waiting lines are not all sent again after each answer")
		assert.Equal(t, answers(t, input), read(t, cfg.Output))
	})
}

func TestSmallLinesDoNotStarveALargeOneThatGets429(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const large = 30
		input := sizedLines(300, func(i int) int {
			if i == large {
				return 10
			}
			return 1
		})
		handler, start := &budget{room: 10}, time.Now()
		_, err := runWith(t.Context(), files(t, input), handler, Options{Concurrency: 20})
		require.NoError(t, err)
		assert.Contains(t, handler.admitted[:large+20], 10)
		assert.LessOrEqual(t, time.Since(start), 36*time.Second, "the small lines run ten at a time again")
	})
}

func TestAJobWaitsForAFullHandlerButNotForEver(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		cfg, handler, start := files(t, sizedLines(3, func(i int) int { return 1 + i })), &budget{}, time.Now()
		time.AfterFunc(time.Minute, func() {
			handler.mu.Lock()
			defer handler.mu.Unlock()
			handler.room = 2
		})
		counts, err := run(t.Context(), cfg, handler)
		require.EqualError(t, err, "line 3 has been turned away for 10m0s: the engine is busy: no room")
		assert.Equal(t, Counts{Total: 3, Done: 2}, counts)
		assert.InDelta(t, 11*60, time.Since(start).Seconds(), 10)

		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		cfg.Resume = true
		_, err = run(ctx, cfg, handler)
		assert.ErrorIs(t, err, context.DeadlineExceeded)
	})
}
