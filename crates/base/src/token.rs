//! Tokens, by which a link tells a channel that an operation is over.

use std::any::TypeId;
use std::marker::PhantomData;

use crate::Channel;

/// What a channel keeps in a [`Token`]: a value that fits one word.
pub trait Completion: Send + Sized + 'static {
    const CHANNEL: Channel;

    fn into_word(self) -> usize;

    fn from_word(word: Word<Self>) -> Self;
}

/// What [`Completion::into_word`] made of one `T`. It comes back once, and only from a token.
pub struct Word<T>(usize, PhantomData<T>);

impl<T> Word<T> {
    #[inline(always)]
    pub fn get(self) -> usize {
        self.0
    }
}

/// Stands for one operation. It cannot be copied, or made without the value that it holds:
///
/// ```compile_fail,E0382
/// # use ferrule_base::{Sink, Token};
/// fn twice(sink: &impl Sink, token: Token) {
///     sink.done(token, Ok(()));
///     sink.done(token, Ok(()));
/// }
/// ```
#[derive(Debug)]
pub struct Token {
    kind: &'static (Channel, TypeId),
    word: usize,
}

impl Token {
    #[inline(always)]
    pub fn new<T: Completion>(value: T) -> Self {
        Self { kind: const { &(T::CHANNEL, TypeId::of::<T>()) }, word: value.into_word() }
    }

    #[inline(always)]
    pub fn channel(&self) -> Channel {
        self.kind.0
    }

    /// Whether it was made from a `T`.
    #[inline(always)]
    pub fn holds<T: Completion>(&self) -> bool {
        self.kind.1 == TypeId::of::<T>()
    }

    /// The value that it was made from, which must be a `T`.
    #[inline(always)]
    pub fn redeem<T: Completion>(self) -> T {
        assert!(self.holds::<T>(), "a token reached another channel than its own");
        T::from_word(Word(self.word, PhantomData))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::Numbered;

    struct Other;

    impl Completion for Other {
        const CHANNEL: Channel = Numbered::CHANNEL;

        fn into_word(self) -> usize {
            0
        }

        fn from_word(_: Word<Self>) -> Self {
            Self
        }
    }

    #[test]
    #[should_panic(expected = "another channel")]
    fn a_token_is_redeemed_only_for_the_type_that_made_it() {
        Token::new(Numbered(8)).redeem::<Other>();
    }
}
