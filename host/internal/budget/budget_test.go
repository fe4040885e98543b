package budget

import (
	"context"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const mib = 1 << 20

func open(t *testing.T, b *Budget) *Account {
	ctx, a := b.Open(t.Context())
	require.Same(t, a, FromContext(ctx))
	return a
}

func TestLargeRequestsLeaveAQuarterToSmallOnes(t *testing.T) {
	b := New(8 * mib)
	first, second := open(t, b), open(t, b)
	err := first.Hold(4*mib+1, "its body")
	assert.ErrorIs(t, err, ErrTooLarge)
	assert.ErrorContains(t, err, "with its body it needs more than 4.0 MiB")

	require.NoError(t, first.Hold(4*mib, ""))
	require.NoError(t, second.Hold(2*mib, ""))
	assert.ErrorIs(t, second.Hold(1, ""), ErrFull)
	for range 8 {
		require.NoError(t, open(t, b).Hold(mib/4, ""))
	}
	assert.ErrorIs(t, open(t, b).Hold(1, ""), ErrFull)

	first.Release(mib)
	second.Close()
	second.Release(mib) // What comes after Close changes nothing.
	assert.EqualValues(t, 5*mib, b.Used())
}

func TestReservedMemoryOutlastsAFullBudget(t *testing.T) {
	b := New(8 * mib)
	a := open(t, b)
	require.NoError(t, a.Hold(mib, ""))
	require.NoError(t, a.ReserveOutput(mib))
	require.NoError(t, open(t, b).Hold(4*mib, ""))
	assert.ErrorIs(t, a.Hold(1, ""), ErrFull, "the reserve is for output alone")
	require.NoError(t, a.HoldOutput(mib, ""))
	assert.ErrorIs(t, a.HoldOutput(1, ""), ErrFull)
	a.ReleaseOutput(mib)
	assert.EqualValues(t, 6*mib, b.Used())
}

func TestASharedValueCountsOnceUntilItsLastHolderLeaves(t *testing.T) {
	b := New(8 * mib)
	first, second, value := open(t, b), open(t, b), new(int)
	for _, a := range []*Account{first, first, second} {
		require.NoError(t, a.HoldShared(value, 3*mib, ""))
	}
	first.Close()
	assert.EqualValues(t, 3*mib, b.Used())
	second.Close()
	assert.Zero(t, b.Used())
}

func TestTurnsGoToTheOldestAndTheCheapestAlternately(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := New(mib)
		b.short, b.long = &queue{free: 1}, &queue{free: 1}
		a := open(t, b)
		first, err := a.Turn(t.Context(), time.Hour)
		require.NoError(t, err)

		var order []time.Duration
		var waiters sync.WaitGroup
		leaving, leave := context.WithCancel(t.Context())
		for _, cost := range []time.Duration{9, 8, 7, 1, 2, 3} {
			ctx := t.Context()
			if cost == 1 {
				ctx = leaving
			}
			waiters.Go(func() {
				if turn, err := a.Turn(ctx, cost*time.Second); err == nil {
					order = append(order, cost)
					turn.End()
				}
			})
			synctest.Wait()
		}
		short, err := a.Turn(t.Context(), time.Millisecond)
		require.NoError(t, err, "short work does not wait for long work")
		short.End()
		leave()
		synctest.Wait()

		first.End()
		waiters.Wait()
		assert.Equal(t, []time.Duration{9, 2, 8, 3, 7}, order)
		assert.Equal(t, 1, b.long.free)
	})
}
