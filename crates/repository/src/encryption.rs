//! Encryption of a stream, in chunks of AES-256-GCM. A chunk's nonce holds its number and whether it is the last, so
//! none can be moved, dropped or added unnoticed.

use std::{
    io::{self, ErrorKind, Read, Write},
    num::NonZeroU32,
    sync::{Arc, Mutex, PoisonError},
};

use ring::{
    aead::{AES_256_GCM, Aad, LessSafeKey, Nonce, UnboundKey},
    hmac, pbkdf2,
    rand::{SecureRandom, SystemRandom},
};

use crate::error::Damage;

const MAGIC: &[u8] = b"ASHLAR\0";
const VERSION: u8 = 1;
const SALT_BYTES: usize = 32;
const TAG_BYTES: usize = 16;
const CHUNK_BYTES: usize = 64 << 10;
const ROUNDS: NonZeroU32 = NonZeroU32::new(600_000).unwrap();

/// The secret from which each file's key is derived.
#[derive(Clone)]
pub struct Passphrase {
    bytes: Arc<[u8]>,
    /// The last salt and its PBKDF2 result. PBKDF2 is slow on purpose, and a WAL archive has thousands of files.
    stretched: Arc<Mutex<Option<Stretched>>>,
}

type Stretched = (Vec<u8>, hmac::Key);

impl Passphrase {
    /// Returns `None` for an empty passphrase.
    pub fn new(bytes: &[u8]) -> Option<Self> {
        (!bytes.is_empty()).then(|| Self { bytes: bytes.into(), stretched: Arc::default() })
    }

    /// Derives a file's key. The first half of the salt goes into PBKDF2, and all of it into the final HMAC.
    fn key(&self, salt: &[u8]) -> hmac::Tag {
        let mut cached = self.stretched.lock().unwrap_or_else(PoisonError::into_inner);
        let half = &salt[..SALT_BYTES / 2];
        let (_, stretched) = cached.take().filter(|(last, _)| last == half).unwrap_or_else(|| {
            let mut bytes = [0; 32];
            pbkdf2::derive(pbkdf2::PBKDF2_HMAC_SHA256, ROUNDS, half, &self.bytes, &mut bytes);
            (Vec::new(), hmac::Key::new(hmac::HMAC_SHA256, &bytes))
        });
        hmac::sign(&cached.insert((half.into(), stretched)).1, salt)
    }

    /// Returns a random salt. Its first half is that of the cached PBKDF2 result, if there is one.
    fn fresh_salt(&self) -> io::Result<[u8; SALT_BYTES]> {
        let mut salt = [0; SALT_BYTES];
        SystemRandom::new().fill(&mut salt).map_err(|_| io::Error::other("the kernel gives no random bytes"))?;
        if let Some((half, _)) = &*self.stretched.lock().unwrap_or_else(PoisonError::into_inner) {
            salt[..half.len()].copy_from_slice(half);
        }
        Ok(salt)
    }
}

/// The cipher of one file. Every file has its own salt, and so its own key.
struct Cipher {
    key: LessSafeKey,
    chunks: u64,
}

impl Cipher {
    fn new(passphrase: &Passphrase, salt: &[u8]) -> io::Result<Self> {
        let key = UnboundKey::new(&AES_256_GCM, passphrase.key(salt).as_ref());
        let key = key.map_err(|_| io::Error::other("the key has the wrong length"))?;
        Ok(Self { key: LessSafeKey::new(key), chunks: 0 })
    }

    fn next_nonce(&mut self, is_last: bool) -> Nonce {
        let mut nonce = [0; 12];
        nonce[3..11].copy_from_slice(&self.chunks.to_be_bytes());
        nonce[11] = is_last.into();
        self.chunks += 1;
        Nonce::assume_unique_for_key(nonce)
    }

    fn decrypt(&mut self, chunk: &mut Vec<u8>, is_last: bool) -> bool {
        let nonce = self.next_nonce(is_last);
        let length = self.key.open_in_place(nonce, Aad::empty(), chunk).map(|plain| plain.len());
        chunk.truncate(length.unwrap_or(0));
        length.is_ok()
    }
}

/// Encrypts what is written to it. Without a call to [`Self::finish`], the output reads as truncated.
pub struct Encryptor<W> {
    cipher: Cipher,
    chunk: Vec<u8>,
    sink: W,
}

impl<W: Write> Encryptor<W> {
    pub fn new(passphrase: &Passphrase, mut sink: W) -> io::Result<Self> {
        let salt = passphrase.fresh_salt()?;
        sink.write_all(&[MAGIC, &[VERSION], &salt].concat())?;
        let mut encryptor = Self { cipher: Cipher::new(passphrase, &salt)?, chunk: Vec::new(), sink };
        // The first chunk is empty. It lets a reader tell a wrong passphrase from damage to the data.
        encryptor.emit(false)?;
        Ok(encryptor)
    }

    fn emit(&mut self, is_last: bool) -> io::Result<()> {
        let nonce = self.cipher.next_nonce(is_last);
        let encrypted = self.cipher.key.seal_in_place_append_tag(nonce, Aad::empty(), &mut self.chunk);
        encrypted.map_err(|_| io::Error::other("cannot encrypt"))?;
        self.sink.write_all(&self.chunk)?;
        self.chunk.clear();
        Ok(())
    }

    /// The last chunk is the only short one, and may be empty.
    pub fn finish(mut self) -> io::Result<()> {
        self.emit(true)
    }
}

impl<W: Write> Write for Encryptor<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let count = bytes.len().min(CHUNK_BYTES - self.chunk.len());
        self.chunk.extend_from_slice(&bytes[..count]);
        if self.chunk.len() == CHUNK_BYTES {
            self.emit(false)?;
        }
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.sink.flush()
    }
}

/// Decrypts a stream. It returns only authenticated bytes, and reports the end only where the writer ended.
pub struct Decryptor<R> {
    cipher: Cipher,
    chunk: io::Cursor<Vec<u8>>,
    is_finished: bool,
    /// Set after a damaged chunk. Later chunks are not returned, since the data would have a gap.
    has_failed: bool,
    source: R,
}

fn invalid(message: impl Into<String>) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, message.into())
}

impl<R: Read> Decryptor<R> {
    pub fn new(passphrase: &Passphrase, mut source: R) -> io::Result<Self> {
        let mut header = Vec::new();
        source.by_ref().take((MAGIC.len() + 1 + SALT_BYTES + TAG_BYTES) as u64).read_to_end(&mut header)?;
        let (salt, key_check) = match header.strip_prefix(MAGIC) {
            Some([VERSION, rest @ ..]) if rest.len() == SALT_BYTES + TAG_BYTES => rest.split_at(SALT_BYTES),
            Some([version, ..]) if *version > VERSION => {
                return Err(invalid(format!(
                    "its format, {version}, is from a newer Ashlar, or its header is damaged"
                )));
            }
            _ => return Err(Damage::EncryptionHeader.into()),
        };
        let mut cipher = Cipher::new(passphrase, salt)?;
        if !cipher.decrypt(&mut key_check.to_vec(), false) {
            return Err(invalid("the passphrase is not the one that it was encrypted with, or its header is damaged"));
        }
        Ok(Self { cipher, chunk: Default::default(), is_finished: false, has_failed: false, source })
    }
}

impl<R: Read> Read for Decryptor<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.chunk.position() == self.chunk.get_ref().len() as u64 && !self.is_finished {
            let mut chunk = std::mem::take(&mut self.chunk).into_inner();
            chunk.clear();
            let length = self.source.by_ref().take((CHUNK_BYTES + TAG_BYTES) as u64).read_to_end(&mut chunk)?;
            let is_last = length < CHUNK_BYTES + TAG_BYTES;
            let start = (self.cipher.chunks - 1) * CHUNK_BYTES as u64;
            self.has_failed = self.has_failed || !self.cipher.decrypt(&mut chunk, is_last);
            if self.has_failed {
                return Err(Damage::EncryptedChunk { start }.into());
            }
            self.chunk = io::Cursor::new(chunk);
            self.is_finished = is_last;
        }
        self.chunk.read(buffer)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HEADER: usize = MAGIC.len() + 1 + SALT_BYTES + TAG_BYTES;
    const STORED: usize = CHUNK_BYTES + TAG_BYTES;

    fn encrypt(plain: &[u8]) -> Vec<u8> {
        encrypt_with(&Passphrase::new(b"open sesame").unwrap(), plain)
    }

    fn encrypt_with(passphrase: &Passphrase, plain: &[u8]) -> Vec<u8> {
        let mut encrypted = Vec::new();
        let mut encryptor = Encryptor::new(passphrase, &mut encrypted).unwrap();
        encryptor.write_all(plain).and_then(|()| encryptor.finish()).unwrap();
        encrypted
    }

    fn decrypt(encrypted: &[u8], passphrase: &str) -> Result<Vec<u8>, String> {
        let mut plain = Vec::new();
        let decryptor = Decryptor::new(&Passphrase::new(passphrase.as_bytes()).unwrap(), encrypted);
        decryptor
            .and_then(|mut decryptor| decryptor.read_to_end(&mut plain))
            .map(|_| plain)
            .map_err(|error| error.to_string())
    }

    #[test]
    fn every_change_to_an_encrypted_file_is_found() {
        let plain: Vec<u8> = (0..2 * CHUNK_BYTES).map(|at| (at % 251) as u8).collect();
        let encrypted = encrypt(&plain);
        assert_eq!(decrypt(&encrypted, "open sesame"), Ok(plain));

        let header = &encrypted[..HEADER];
        let first = &encrypted[HEADER..][..STORED];
        let second = &encrypted[HEADER + STORED..][..STORED];
        let end = &encrypted[HEADER + 2 * STORED..];
        let mut flipped = encrypted.clone();
        flipped[HEADER + STORED + 9] ^= 1;
        for (damaged, expected) in [
            (flipped, "after byte 65536"),
            ([header, first, second].concat(), "after byte 131072"),
            ([header, second, first, end].concat(), "after byte 0"),
            ([header, first, end].concat(), "after byte 65536"),
            ([&encrypted, &b"x"[..]].concat(), "after byte 131072"),
            (header[..20].to_vec(), "its header is damaged"),
            ([MAGIC, &[2]].concat(), "from a newer Ashlar"),
        ] {
            let message = decrypt(&damaged, "open sesame").unwrap_err();
            assert!(message.contains(expected), "{message}");
        }
        assert!(decrypt(&encrypted, "open barley").unwrap_err().contains("the passphrase is not the one"));
    }

    #[test]
    fn nothing_is_read_past_a_damaged_chunk() {
        let passphrase = Passphrase::new(b"open sesame").unwrap();
        let mut encrypted = encrypt_with(&passphrase, &vec![7; 2 * CHUNK_BYTES]);
        encrypted[HEADER] ^= 1;
        let mut decryptor = Decryptor::new(&passphrase, &encrypted[..]).unwrap();
        assert!((0..4).all(|_| decryptor.read(&mut [0; 8]).is_err()));
    }

    #[test]
    fn no_two_files_share_a_key() {
        let passphrase = Passphrase::new(b"open sesame").unwrap();
        let [first, second] = [(); 2].map(|()| encrypt_with(&passphrase, b"same"));
        assert_ne!(first[HEADER..], second[HEADER..]);
        assert_eq!(decrypt(&second, "open sesame"), Ok(b"same".to_vec()));
    }

    /// The test vector was made from the manual's description of the format, with another library.
    #[test]
    fn the_first_format_is_decrypted() {
        let encrypted = hex::decode(concat!(
            "4153484c41520001000102030405060708090a0b0c0d0e0f101112131415161718191a1b1c1d1e1f",
            "93d6cfaf931715af704dc00cdb5ef892e54f897fa0b773c484256923f182fef908e76cd915f5a2a39352cf50"
        ))
        .unwrap();
        assert_eq!(decrypt(&encrypted, "open sesame"), Ok(b"first format".to_vec()));
    }
}
